/* The bytes of a stored row. envserver/replay/layout.py places its columns.
 *
 * A row is one step of one episode, with its n-step reward and discount. It has two views, the one
 * that was acted on and the one to bootstrap from, which are laid out alike. A view begins with the
 * int64 positions of its frames in the frame log; small arrays and the mask follow, as they are. */
#ifndef ES_ROW_H
#define ES_ROW_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* A row's flags. One that was given to add() has none, and belongs to no episode. */
enum {
    ES_PLAYED = 1,
    ES_FIRST = 2,    /* Of its episode, for its seat. */
    ES_FOLLOWS = 4,  /* The same env and seat's previous row is the step before. */
    ES_ONE_STEP = 8, /* Its second view is the very next one. */
    ES_TERMINATED = 16,
    ES_TRUNCATED = 32
};

typedef struct es_row_format {
    size_t bytes, next_at, flags_at;
    int32_t frames;            /* In one view. */
    const size_t *frame_bytes; /* Of each. */
} es_row_format;

/* One array of a row. */
typedef struct es_column {
    size_t at, bytes; /* Where it lies in the row, and its size outside the store. */
    int32_t frames;   /* Not 0: the row holds the positions of this many equal parts of it. */
    size_t pixels;    /* Above 1: the frames take turns this many times, as on a last axis. */
    bool narrow;      /* Its int64s are stored as bytes. */
} es_column;

/* Rows have no padding, so their numbers are not aligned. */
static inline int64_t es_integer_at(const void *array, int64_t i) {
    int64_t value;
    memcpy(&value, (const char *)array + i * 8, sizeof value);
    return value;
}

static inline void es_set_integer(void *array, int64_t i, int64_t value) {
    memcpy((char *)array + i * 8, &value, sizeof value);
}

static inline double es_double_at(const void *array, int64_t i) {
    double value;
    memcpy(&value, (const char *)array + i * 8, sizeof value);
    return value;
}

static inline int64_t es_least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t es_most(int64_t a, int64_t b) { return a > b ? a : b; }

/* memcpy, without the call for the few bytes that most fields have. */
static inline void es_copy(void *__restrict target, const void *__restrict source, size_t bytes) {
    uint8_t *to = (uint8_t *)target;
    const uint8_t *from = (const uint8_t *)source;
    if (bytes - 16 <= 16) {
        memcpy(to, from, 16);
        memcpy(to + bytes - 16, from + bytes - 16, 16);
    } else if (bytes - 8 < 8) {
        memcpy(to, from, 8);
        memcpy(to + bytes - 8, from + bytes - 8, 8);
    } else if (bytes - 4 < 4) {
        memcpy(to, from, 4);
        memcpy(to + bytes - 4, from + bytes - 4, 4);
    } else if (bytes == 1) {
        *to = *from;
    } else {
        memcpy(to, from, bytes);
    }
}

/* `count` items of `bytes` each, from one strided array to another. */
static inline void es_copy_strided(uint8_t *to, size_t to_stride, const uint8_t *from,
                                   size_t from_stride, size_t bytes, size_t count) {
#define ES_ITEMS(size)                                                                             \
    for (size_t i = 0; i < count; i++)                                                             \
        memcpy(to + i * to_stride, from + i * from_stride, size);                                  \
    return
    switch (bytes) {
    case 1:
        ES_ITEMS(1);
    case 4:
        ES_ITEMS(4);
    case 8:
        ES_ITEMS(8);
    case 16:
        ES_ITEMS(16);
    }
#undef ES_ITEMS
    for (size_t i = 0; i < count; i++)
        es_copy(to + i * to_stride, from + i * from_stride, bytes);
}

/* Frame `i` of a column's array: in place if it is contiguous, or else gathered into `scratch`. */
static inline const uint8_t *es_frame_of(const es_column *column, const uint8_t *array, int32_t i,
                                         uint8_t *scratch) {
    const size_t frames = (size_t)column->frames, part = column->bytes / frames / column->pixels;
    if (column->pixels == 1)
        return array + (size_t)i * part;
    es_copy_strided(scratch, part, array + (size_t)i * part, frames * part, part, column->pixels);
    return scratch;
}

#endif
