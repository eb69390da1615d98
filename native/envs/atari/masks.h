/* A line of the picture as 160 bits, and tables of the shapes that the TIA puts on one. */
#ifndef ATARI_MASKS_H
#define ATARI_MASKS_H

#include "video.h"

/* Bit i is pixel i. The bits from 160 on are always 0. */
typedef uint64_t mask __attribute__((vector_size(32), aligned(32)));
typedef uint32_t mask_words __attribute__((vector_size(32), aligned(32)));

enum { SPAN_STARTS = WIDTH + 1 + 64 };

typedef struct mask_tables {
    mask from[WIDTH + 1];       /* Pixel x and all to its right. */
    mask span[6][SPAN_STARTS];  /* 1 << i pixels from x on, round the line's end if need be. */
    mask playfield[2][3][256];  /* By reflection, register and value. */
    uint32_t player[3][2][256]; /* By size, reflection and graphics; repeated to fill 32 bits. */
    uint64_t bytes[256];        /* Each bit as a byte of all zeros or all ones. */
    int8_t motion[LINE_CYCLES][16]; /* Rightwards, by HMOVE's cycle and the motion register. */
    uint8_t delay[4 * 256]; /* In clocks, by an event's register and its cycle's low two bits. */
} mask_tables;

/* Filled as the library loads. */
extern mask_tables tables __attribute__((visibility("hidden")));

/* When the event takes effect. */
ES_INLINE int32_t event_clock(event e) {
    return (int32_t)event_cycle(e) * 3 + tables.delay[(e >> 8) % sizeof tables.delay];
}

#define MASK_ANY(m) (((m)[0] | (m)[1] | (m)[2]) != 0)

#endif
