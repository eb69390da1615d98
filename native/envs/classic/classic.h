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

/* For check_state. The comparisons are written so that NaN fails them. */
static inline const char *check_lane(const es_env *env, int columns, const double *state_low,
                                     const double *state_high, int obs_size, const double *obs_low,
                                     const double *obs_high) {
    column *state = env->state;
    const float *obs = env->obs[0];
    for (int i = 0; i < columns; i++)
        if (!(state[i][env->lane] >= state_low[i] && state[i][env->lane] <= state_high[i]))
            return "an env's state is out of range";
    for (int i = 0; i < obs_size; i++)
        if (!(obs[i] >= (float)obs_low[i] && obs[i] <= (float)obs_high[i]))
            return "an env's observation is out of range";
    return NULL;
}

#endif
