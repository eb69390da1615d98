/* envserver.h: the whole contract between an env and the server.
 *
 * An env is a shared library that ends with ES_EXPORT(...). It reports what happened; the runner
 * owns autoreset, time limits, final observations, episode statistics and seeding. Every hook is
 * called from one thread, and hooks that return text return NULL for success. */
#ifndef ENVSERVER_H
#define ENVSERVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The structs grow at their ends, and a definition says how large its own are, so a library keeps
 * working with later envservers of the same version. */
#define ES_ABI_VERSION 2
#define ES_BLOCK 64      /* The most envs in one call of step_block. */
#define ES_MAX_DIMS 4    /* Axes of a field or an array. */
#define ES_MAX_FIELDS 16 /* Observation fields; also info, values, tables and log fields. */
#define ES_MAX_OPTIONS 32
#define ES_MAX_SEATS 16

/* ---- Random numbers: one xoroshiro128++ stream per env, seeded by the runner. ---- */

typedef struct es_rng {
    uint64_t a, b;
} es_rng;

static inline uint64_t es_rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

static inline uint64_t es_random(es_rng *rng) {
    uint64_t a = rng->a, b = rng->a ^ rng->b, drawn = es_rotate(rng->a + rng->b, 17) + a;
    rng->a = es_rotate(a, 49) ^ b ^ (b << 21);
    rng->b = es_rotate(b, 28);
    return drawn;
}

/* Uniform in [low, high). */
static inline double es_uniform(es_rng *rng, double low, double high) {
    return low + (high - low) * ((double)(int64_t)(es_random(rng) >> 11) * 0x1p-53);
}

/* Uniform in 0..n-1, with a bias below n / 2^64. */
static inline uint32_t es_below(es_rng *rng, uint32_t n) {
    uint64_t x = es_random(rng);
    return (uint32_t)(((x >> 32) * n + ((x & 0xffffffffu) * n >> 32)) >> 32);
}

static inline uint64_t es_hash(uint64_t x) {
    x += 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* A stream of your own, such as one for generating shared data in setup. */
static inline es_rng es_seeded(uint64_t seed) {
    es_rng rng = {es_hash(seed), es_hash(es_hash(seed))};
    return rng;
}

/* ---- What an env declares. Lists end at the first entry with no name. ---- */

typedef enum es_dtype {
    ES_FLOAT32,
    ES_FLOAT64,
    ES_UINT8,
    ES_INT8,
    ES_INT16,
    ES_INT32,
    ES_INT64,
    ES_BOOL
} es_dtype;

/* An array that each env has one of. With no shape it is a scalar. */
typedef struct es_field {
    const char *name;
    es_dtype dtype;
    int32_t shape[ES_MAX_DIMS];
    double low, high;           /* Both zero: the whole range of the dtype. */
    const double *lows, *highs; /* Bounds per element, in place of low and high. */
    bool read_only;             /* Named values only: put is refused. */
    bool step_only;             /* Info only: a reset does not have it. */
    uint8_t reserved[14];
} es_field;

/* Set n (discrete), nvec and size (multi-discrete), or size and bounds (box). */
typedef struct es_actions {
    int32_t n;
    const int32_t *nvec;
    int32_t size;
    double low, high; /* Both zero: unbounded. Box actions arrive finite but unclipped. */
    const double *lows, *highs;
} es_actions;

typedef struct es_array {
    es_dtype dtype;
    int32_t ndim;
    int64_t shape[ES_MAX_DIMS];
    const void *data; /* C order. */
} es_array;

/* Pool-wide read-only arrays, which pool.get(name) returns as a list. */
typedef struct es_table {
    const char *name;
    const es_array *arrays;
    int64_t count;
} es_table;

typedef struct es_spec {
    es_field obs[ES_MAX_FIELDS]; /* One field gives a Box, several a Dict. */
    es_actions actions;
    int32_t seats;             /* Players who take turns; 0 means 1. */
    int64_t max_episode_steps; /* 0: no limit. */
    /* Bytes of state per env, zeroed at first. With step_block it is a multiple of 8, and a block's
     * state is state_size / 8 arrays of ES_BLOCK 8-byte values, one value per lane. */
    size_t state_size;
    es_field values[ES_MAX_FIELDS]; /* What get and put reach, by position in this list. */
    es_table tables[ES_MAX_FIELDS];
    const char *log[ES_MAX_FIELDS]; /* What es_log records, by position in this list. */
    int32_t render_height, render_width;
    es_field info[ES_MAX_FIELDS]; /* What each step and reset says in `info`, by position. */
    int32_t frame_stack; /* Not 0: the first axis of obs[0] holds so many frames, newest last. */
    bool exact_rewards;  /* Rewards are float64: write exact_reward in place of reward. */
    bool plain_seeds;    /* Env i gets seed + i, as in Gymnasium, and not a hash of both. */
    bool keeps_score;    /* Statistics count `score` over whole games. It needs .step. */
    /* Agents that act at once; 0 means 1. Each has a row of the pool. See es_env's `alive`. */
    int32_t agents;
} es_spec;

typedef enum es_option_kind { ES_NUMBER, ES_INTEGER, ES_STRING, ES_ARRAYS } es_option_kind;

typedef struct es_option {
    const char *name;
    es_option_kind kind;
    double number;    /* The default of a number or an integer. */
    double min, max;  /* Both zero: any finite value. */
    const char *text; /* The default of a string. */
    es_dtype dtype;   /* ES_ARRAYS: one array or a list of them, converted to this. */
    const char *help;
    uint8_t reserved[16];
} es_option;

/* An option's checked value. It stays valid for as long as the envs live. */
typedef struct es_value {
    double number;
    const char *text;
    const es_array *arrays;
    int64_t count; /* Of arrays; 0 if none was given. */
} es_value;

/* ---- What hooks are given. ---- */

typedef struct es_mean {
    double sum, count;
} es_mean;

/* One env. Its observation rows never move, and hold what it last wrote. */
typedef struct es_env {
    void *state; /* With step_block: the block's state, in which this env is `lane`. */
    int32_t lane;
    int64_t index; /* In the pool. */
    es_rng *rng;
    const es_value *options; /* In the order declared. */
    const void *shared;      /* What setup made. */
    es_mean *log;
    void *obs[ES_MAX_FIELDS];
    const int32_t *action;   /* In step: discrete and multi-discrete actions, within range. */
    const float *box_action; /* In step: box actions. The one that does not apply is NULL. */

    float *reward; /* Written by step: one per seat, zero on entry. */
    bool terminated, truncated;
    int32_t player;    /* With seats: who moves next. Kept between steps; zero on entry to reset. */
    const char *error; /* Set it to stop the worker; the trainer gets this text. */

    void *info[ES_MAX_FIELDS]; /* Rows like those of obs. Write them in step and in reset. */
    const uint64_t *seed;      /* In reset: what rng was just seeded with, or NULL to carry on. */
    double *exact_reward;      /* With exact_rewards, written by step; zero on entry. */
    double score;              /* With keeps_score; zero on entry. NaN: the game is not to count. */
    /* With keeps_score. Set it in a step that ends the episode but not the game, as a lost life
     * does. Autoreset then leaves the env alone, and its next step is a real one. With autoreset
     * disabled, the trainer's unseeded reset finds it set, and should let the game go on. */
    bool game_goes_on;

    /* With agents, obs, info, action and reward each have a row for every agent, end to end, and
     * `terminated` and `truncated` end the episode of them all. `alive` is all true on entry to
     * reset, and kept between steps. Clear an agent's to terminate it, and set it for one to join.
     */
    bool *alive;
    int32_t agent; /* In mask, get and put: the one whose row it is for. */
} es_env;

typedef enum es_width { ES_BASELINE, ES_AVX2, ES_AVX512 } es_width;

/* Up to ES_BLOCK consecutive envs. Every pointer is to lane 0's row. */
typedef struct es_block {
    void *state;
    int32_t count;
    /* Bit i: lane i's episode is over and its results will be dropped. Stepping it anyway is
     * harmless, so long as that logs nothing and copes with any action in range. */
    uint64_t idle;
    es_width width;
    int64_t index;
    es_rng *rng;
    const es_value *options;
    const void *shared;
    es_mean *log;
    void *obs[ES_MAX_FIELDS];
    const int32_t *action;
    const float *box_action;

    float *reward; /* count x seats; these three are zero on entry. */
    uint8_t *terminated, *truncated;
    int32_t *player; /* With seats; otherwise NULL. */
    const char *error;

    void *info[ES_MAX_FIELDS];
    double *exact_reward; /* With exact_rewards: one for each lane, zero on entry. */
} es_block;

typedef struct es_definition {
    uint32_t abi_version, spec_offset, spec_size; /* ES_EXPORT sets these. */
    const char *name;
    const char *summary;
    es_option options[ES_MAX_OPTIONS];

    void (*reset)(es_env *env); /* Starts an episode and writes its observation. */
    void (*step)(es_env *env);  /* Give this or step_block. */
    void (*step_block)(es_block *block);

    /* All that follows is optional. */

    /* Once per worker, before any env exists: check the options, adjust the spec to them, and
     * build data for the envs to share. Every worker must arrive at the same result. */
    const char *(*setup)(const es_value *options, es_spec *spec, void **shared);
    const char *(*init)(es_env *env); /* Once per env. Draw no random numbers here. */
    void (*close)(es_env *env);
    /* After each reset and step: es_allow each legal action. Multi-discrete masks run end to end.
     * It is not called when the pool has masks off, and step may then get any action in range. */
    void (*mask)(const es_env *env, uint64_t *bits);
    void (*get)(const es_env *env, int32_t value, void *out);
    void (*put)(es_env *env, int32_t value, const void *in); /* Already checked against bounds. */
    void (*render)(const es_env *env, uint8_t *rgb);         /* height x width x 3, all zero. */

    /* For snapshots, either promise that the state holds no pointers, or give save and load.
     * save returns the bytes that it needs, and writes them if `out` is not NULL. */
    bool plain_state;
    size_t (*save)(const es_env *env, void *out);
    const char *(*load)(es_env *env, const void *in, size_t size);
    /* With plain_state: the state has just come from a client, who may have forged it. Say what is
     * wrong with it unless every other hook is safe on it; the old state is then put back. */
    const char *(*check_state)(const es_env *env);
    /* Frees what setup made, once the envs are closed. It matters under workers=0, where the
     * process outlives the pool. */
    void (*teardown)(void *shared);

    es_spec spec; /* Last, so that both it and the hooks can grow. */
} es_definition;

#define ES_EXPORT(...)                                                                             \
    __attribute__((visibility("default")))                                                         \
    const es_definition envserver_definition = {.abi_version = ES_ABI_VERSION,                     \
                                                .spec_offset = offsetof(es_definition, spec),      \
                                                .spec_size = sizeof(es_spec),                      \
                                                __VA_ARGS__}

static inline void es_allow(uint64_t *bits, int32_t action) {
    bits[action / 64] |= UINT64_C(1) << (action % 64);
}

/* Adds one sample to a log field; pool.log() gives the mean. `log` is env->log or block->log. */
static inline void es_log(es_mean *log, int32_t field, double value) {
    log[field].sum += value;
    log[field].count += 1;
}

/* ---- Vector widths. ----
 *
 * ES_VECTORIZE(name, kernel) defines `static void name(es_block *)`, which runs the ES_INLINE
 * function `kernel` as compiled for the width of this CPU. Built with -ffp-contract=off, every
 * width gives the same bits. */
#define ES_INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#define ES_TARGET_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define ES_TARGET_AVX512                                                                           \
    __attribute__((target("avx2,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl")))
#else
#define ES_TARGET_AVX2
#define ES_TARGET_AVX512
#endif

#define ES_VECTORIZE(name, kernel)                                                                 \
    ES_TARGET_AVX512 static void name##_avx512(es_block *block) { kernel(block); }                 \
    ES_TARGET_AVX2 static void name##_avx2(es_block *block) { kernel(block); }                     \
    static void name(es_block *block) {                                                            \
        if (block->width == ES_AVX512)                                                             \
            name##_avx512(block);                                                                  \
        else if (block->width == ES_AVX2)                                                          \
            name##_avx2(block);                                                                    \
        else                                                                                       \
            kernel(block);                                                                         \
    }

#endif
