/* The kinds of option. OPTIONS(DECLARE) is a task's list for ES_EXPORT, and OPTIONS(READ) the
 * statements that read the `given` values into the settings `s`. */
#ifndef MUJOCO_OPTIONS_H
#define MUJOCO_OPTIONS_H

#include "task.h"

#define DECLARE(kind, key, ...) {.name = #key, DECLARE_##kind(__VA_ARGS__)},
#define DECLARE_NUMBER(value) .number = value, .min = -1e9, .max = 1e9
#define DECLARE_NOISE(value) .number = value, .max = 1e6
#define DECLARE_FLAG(value) .kind = ES_INTEGER, .number = value, .max = 1
#define DECLARE_STEPS(value) .kind = ES_INTEGER, .number = value, .min = 1, .max = 1000
#define DECLARE_BODY(value)                                                                        \
    .kind = ES_INTEGER, .number = value, .max = NBODY - 1, .help = "The body's index"
#define DECLARE_RANGE(low, high)                                                                   \
    .kind = ES_ARRAYS, .dtype = ES_FLOAT64,                                                        \
    .help = "Low and high; () stands for (" #low ", " #high ")"

static const double inf = INFINITY; /* The help would show that macro's expansion. */

#define READ(kind, key, ...) READ_##kind(key, __VA_ARGS__) given++;
#define READ_NUMBER(key, value) s.key = given->number;
#define READ_NOISE READ_NUMBER
#define READ_FLAG READ_NUMBER
#define READ_STEPS READ_NUMBER
#define READ_BODY READ_NUMBER
#define READ_RANGE(key, low, high)                                                                 \
    s.key = (range){low, high};                                                                    \
    if (!read_range(given, &s.key))                                                                \
        return "option '" #key "' must be two numbers, (low, high), with low at most high";

static inline bool read_range(const es_value *given, range *out) {
    if (!given->count)
        return true;
    if (given->count != 1 || given->arrays->ndim != 1 || given->arrays->shape[0] != 2)
        return false;
    memcpy(out, given->arrays->data, sizeof *out);
    return out->low <= out->high && out->low < INFINITY && out->high > -INFINITY;
}

#endif
