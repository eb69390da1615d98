/* A picture of capsules over a chequered floor, in parallel projection. */
#ifndef MUJOCO_PICTURE_H
#define MUJOCO_PICTURE_H

#include <stdbool.h>
#include <stdint.h>

enum { PICTURE_SIZE = 480 };

/* The camera looks along y, tilted down toward `focus`. */
typedef struct camera {
    double focus[3];
    double tilt;  /* In degrees: 0 looks from the side, and 90 from above. */
    double span;  /* The metres that the picture is wide. */
    double tile;  /* The side of the floor's squares; 0 for no floor. */
    bool follows; /* The focus is measured from the ground under the centre of mass. */
} camera;

typedef struct capsule {
    double centre[3], half[3]; /* Its ends are at the centre, plus and minus `half`. */
    double radius;
    int body;
} capsule;

/* It reorders the capsules. */
void draw_scene(uint8_t *rgb, camera view, capsule *capsules, int count);

#endif
