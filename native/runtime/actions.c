#include "actions.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "masks.h"
#include "width.h"

/* ---- The common cases, as loops that vectorise. False sends the caller to write_carefully. ----
 */

#define WRITE_INTEGERS(From, To)                                                                   \
    do {                                                                                           \
        const From *restrict from = actions;                                                       \
        To *restrict to = (To *)rows->action + first;                                              \
        From least = from[0], most = from[0];                                                      \
        for (int64_t i = 0; i < size; i++) {                                                       \
            least = from[i] < least ? from[i] : least;                                             \
            most = from[i] > most ? from[i] : most;                                                \
            to[i] = (To)from[i];                                                                   \
        }                                                                                          \
        return least >= rows->action_low[0] && most <= rows->action_high[0];                       \
    } while (0)

#define WRITE_DISCRETE(From)                                                                       \
    if (rows->action_dtype == ES_UINT8)                                                            \
        WRITE_INTEGERS(From, uint8_t);                                                             \
    WRITE_INTEGERS(From, int32_t)

#define WRITE_FLOATS(From)                                                                         \
    do {                                                                                           \
        const From *restrict from = actions;                                                       \
        float *restrict to = (float *)rows->action + first;                                        \
        int unfit = 0;                                                                             \
        for (int64_t i = 0; i < size; i++) {                                                       \
            float value = (float)from[i];                                                          \
            unfit |= !(fabsf(value) <= FLT_MAX);                                                   \
            to[i] = value;                                                                         \
        }                                                                                          \
        return !unfit;                                                                             \
    } while (0)

ES_INLINE bool write_common(const es_rows *rows, int64_t first, int64_t size, const void *actions,
                            es_dtype dtype) {
    if (rows->action_dtype == ES_FLOAT32 && dtype == ES_FLOAT32)
        WRITE_FLOATS(float);
    if (rows->action_dtype == ES_FLOAT32 && dtype == ES_FLOAT64)
        WRITE_FLOATS(double);
    if (rows->packed_actions && dtype == ES_UINT8)
        return memcpy((uint8_t *)rows->action + first, actions, (size_t)size);
    if (!rows->action_low || rows->action_size != 1)
        return false;
    switch (dtype) {
    case ES_INT64:
        WRITE_DISCRETE(int64_t);
    case ES_INT32:
        WRITE_DISCRETE(int32_t);
    case ES_INT8:
        WRITE_DISCRETE(int8_t);
    case ES_UINT8:
    case ES_BOOL:
        WRITE_DISCRETE(uint8_t);
    default:
        return false;
    }
}

ES_AT_EACH_WIDTH(bool, write_quickly, write_common,
                 (const es_rows *rows, int64_t first, int64_t size, const void *actions,
                  es_dtype dtype),
                 (rows, first, size, actions, dtype))

/* ---- Every other case. ---- */

/* Rounding a huge int64 cannot bring it into an int32's range. */
static double value_at(const void *array, es_dtype dtype, int64_t i) {
    switch (dtype) {
    case ES_FLOAT32:
        return ((const float *)array)[i];
    case ES_FLOAT64:
        return ((const double *)array)[i];
    case ES_INT8:
        return ((const int8_t *)array)[i];
    case ES_INT16:
        return ((const int16_t *)array)[i];
    case ES_INT32:
        return ((const int32_t *)array)[i];
    case ES_INT64:
        return (double)((const int64_t *)array)[i];
    default:
        return ((const uint8_t *)array)[i];
    }
}

/* Whether the row's next step is a filler, which ignores its action. */
static bool is_filler(const es_rows *rows, int64_t row) {
    if (rows->alive)
        return !rows->alive[row];
    if (rows->ended_game_over) /* Where games span episodes, the flags do not tell. */
        return false;
    return rows->autoreset == ES_NEXT_STEP && (rows->terminated[row] || rows->truncated[row]);
}

/* Whether the value was fit to be written. */
static bool write_one(const es_rows *rows, int64_t at, int32_t part, double value) {
    if (!rows->action_low)
        return rows->action_dtype == ES_FLOAT32
                   ? isfinite(((float *)rows->action)[at] = (float)value)
                   : isfinite(((double *)rows->action)[at] = value);
    if (!(value >= rows->action_low[part] && value <= rows->action_high[part]) ||
        value != (int32_t)value)
        return false;
    if (rows->action_dtype == ES_UINT8)
        ((uint8_t *)rows->action)[at] = (uint8_t)value;
    else
        ((int32_t *)rows->action)[at] = (int32_t)value;
    return true;
}

/* Returns the index of the first bad value, or -1. */
static int64_t write_carefully(const es_rows *rows, int64_t first, int64_t size,
                               const void *actions, es_dtype dtype) {
    int32_t part = 0;
    for (int64_t i = 0; i < size; i++, part = part + 1 < rows->action_size ? part + 1 : 0) {
        if (write_one(rows, first + i, part, value_at(actions, dtype, i)))
            continue;
        if (!is_filler(rows, (first + i) / rows->action_size))
            return i;
        /* A block steps its idle lanes too, so they need some valid action. */
        write_one(rows, first + i, part, rows->action_low ? rows->action_low[part] : 0);
    }
    return -1;
}

static int64_t find_masked(const es_rows *rows, int64_t row, int64_t count) {
    const int32_t parts = rows->action_size;
    for (int64_t i = 0; i < count; i++) {
        const uint64_t *bits = es_mask_row(rows, row + i);
        for (int32_t part = 0, offset = 0; part < parts; part++) {
            int64_t at = (row + i) * parts + part;
            int32_t action = rows->action_dtype == ES_UINT8 ? ((const uint8_t *)rows->action)[at]
                                                            : ((const int32_t *)rows->action)[at];
            if (!es_allows(bits, offset + (action - rows->action_low[part])) &&
                !is_filler(rows, row + i))
                return i * parts + part;
            offset += rows->action_high[part] - rows->action_low[part] + 1;
        }
    }
    return -1;
}

static int64_t find_flag(const uint8_t *flags, int64_t count) {
    const uint8_t *found = memchr(flags, 1, (size_t)count);
    return found ? found - flags : -1;
}

/* The first row of an env whose episode is over, counted from `row`; or -1. */
static int64_t find_finished(const es_rows *rows, int64_t row, int64_t count) {
    if (!rows->alive) {
        const int64_t found = find_flag(rows->terminated + row, count);
        return found >= 0 ? found : find_flag(rows->truncated + row, count);
    }
    for (int64_t first = 0; first < count; first += rows->agents)
        if (find_flag(rows->alive + row + first, rows->agents) < 0)
            return first;
    return -1;
}

es_verdict es_write_actions(es_width width, const es_rows *rows, int64_t row, int64_t count,
                            const void *actions, es_dtype dtype, int64_t *culprit) {
    const int64_t first = row * rows->action_size, size = count * rows->action_size;
    if (!size)
        return ES_ACCEPTED;
    if (rows->autoreset == ES_DISABLED && (*culprit = find_finished(rows, row, count)) >= 0) {
        *culprit *= rows->action_size;
        return ES_FINISHED;
    }
    if (!write_quickly(width, rows, first, size, actions, dtype) &&
        (*culprit = write_carefully(rows, first, size, actions, dtype)) >= 0)
        return ES_BAD_VALUE;
    if (rows->mask_bits && (*culprit = find_masked(rows, row, count)) >= 0)
        return ES_MASKED;
    return ES_ACCEPTED;
}
