/* From screens to one frame of an observation: grey or RGB, the maximum of two, and resized. */
#ifndef ATARI_CAMERA_H
#define ATARI_CAMERA_H

#include "resize.h"
#include "screen.h"

enum { MAX_POOLED = 3 };

/* A worker has one. */
typedef struct camera {
    const display *display;
    int32_t channels;
    const uint8_t *palettes[3];
    resizer resizer;
    _Alignas(64) uint8_t canvases[2][MAX_HEIGHT * WIDTH + RESIZE_SLACK];
    uint8_t plane[MAX_SIDE * MAX_SIDE]; /* One channel of an RGB frame. */
} camera;

/* A screen to pool. `drawn` says that canvas i holds its first channel, for i its place. */
typedef struct exposure {
    const screen *screen;
    bool drawn;
} exposure;

/* `c` is zeroed, up to its canvases. */
void camera_prepare(camera *c, const display *d, bool grey, int height, int width);
void camera_shoot(camera *c, const exposure *exposures, int count, uint8_t *frame);
/* The screen as it is, in RGB. */
void camera_render(camera *c, const screen *s, uint8_t *rgb);

#endif
