/* What the classic control envs share: float64 state in columns, reached by get and put. */
#ifndef ENVS_CLASSIC_H
#define ENVS_CLASSIC_H

#include "envserver.h"

/* One variable of every env in a block. A block's state is an array of columns, and the first ones
 * are Gymnasium's `state`, in its order. */
typedef double column[ES_BLOCK];

#define FLOAT_OBS(size, low, high)                                                                 \
    {.name = "obs", .dtype = ES_FLOAT32, .shape = {size}, .lows = low, .highs = high}
#define STATE_VALUE(size, low, high)                                                               \
    {.name = "state", .dtype = ES_FLOAT64, .shape = {size}, .lows = low, .highs = high}

ES_INLINE double clip(double x, double low, double high) {
    x = x > low ? x : low;
    return x < high ? x : high;
}

static inline void read_lane(const es_env *env, int size, double *out) {
    column *state = env->state;
    for (int i = 0; i < size; i++)
        out[i] = state[i][env->lane];
}

static inline void write_lane(es_env *env, int size, const double *in) {
    column *state = env->state;
    for (int i = 0; i < size; i++)
        state[i][env->lane] = in[i];
}

#endif
