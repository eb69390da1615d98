/* Shrinks or enlarges one channel of a screen, to the same bits as OpenCV's INTER_AREA. */
#ifndef ATARI_RESIZE_H
#define ATARI_RESIZE_H

#include "video.h"

enum { MAX_SIDE = 1024, QUICK_TAPS = 4, LANES = 16 };

/* Target pixel i is made of source pixels first[i] on, with weights start[i] to start[i + 1]. */
typedef struct axis {
    int32_t size;
    uint8_t first[MAX_SIDE];
    uint16_t start[MAX_SIDE + 1];
    float weights[2 * MAX_SIDE];
} axis;

/* The horizontal taps of 16 target pixels, arranged for byte shuffles. */
typedef struct tap_group {
    _Alignas(64) float weights[QUICK_TAPS][LANES];
    uint32_t picks[QUICK_TAPS][LANES]; /* Each pixel's byte, among the 16 that its four share. */
    uint32_t words[LANES];             /* Those bytes, as four-byte words from `base` on. */
    int32_t base;
} tap_group;

typedef struct resizer resizer;
struct resizer {
    /* `source` must be followed by RESIZE_SLACK bytes that may be read. */
    void (*run)(const resizer *r, const uint8_t *source, uint8_t *target);
    int32_t source_height;
    int32_t taps; /* Of each pixel in `groups`; 0 if these cannot hold them. */
    axis rows, columns;
    tap_group groups[WIDTH / LANES];
};

enum { RESIZE_SLACK = 64 };

/* `r` is zeroed, and the sides are from 1 to MAX_SIDE. */
void resizer_prepare(resizer *r, int source_height, int height, int width, es_width vector_width);

#endif
