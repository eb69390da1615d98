/* What a PufferLib env's library exports, once the header for its version has wrapped it. */
#ifndef ES_PUFFERLIB_H
#define ES_PUFFERLIB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ES_PUFFER_ABI_VERSION 2

typedef struct es_item {
    const char *key;
    double value;
    void *ptr;
    const char *str; /* These three are 5.0's. A list has `len` values. */
    double *values;
    int len;
} es_item;

typedef struct es_dict {
    es_item *items;
    int size, capacity;
    const char *name;
} es_dict;

/* Hears what an env does with the kwargs that it was given. */
typedef struct es_puffer_host {
    void *self;
    void (*asked)(void *self, const char *key);
    double (*missing)(void *self, const char *key); /* Gives a stand-in, or does not return. */
    void (*failed)(void *self, const char *message);
} es_puffer_host;

enum { ES_OBSERVATIONS, ES_ACTIONS, ES_REWARDS, ES_TERMINALS, ES_MASK, ES_PUFFER_BUFFERS };

/* One step of consecutive envs. The arrays have a row per agent, but for `restarted`. */
typedef struct es_puffer_step {
    void *envs;
    int64_t count;
    int32_t agents, action_size;
    const float *actions;
    float *rewards;
    uint8_t *terminals;
    uint8_t *restarted;   /* Per env: c_step called c_reset. */
    void *const *buffers; /* Those that the first env is bound to. */
} es_puffer_step;

/* Hooks that the env lacks are NULL. A returned dict is valid until the next call. */
typedef struct es_puffer_definition {
    uint32_t abi_version;
    int32_t contract; /* PufferLib's major version: 3, 4 or 5. */
    const char *name;
    const char *defaults; /* As toolchain/pufferlib_ini.py writes them, or NULL. */
    size_t env_bytes, log_floats;
    size_t item_bytes[ES_PUFFER_BUFFERS];
    const char *observation_dtype, *action_dtype; /* NumPy's names. */
    int32_t observation_size, mask_size;          /* These and the next three: from 4.0 on. */
    bool has_mask;
    int32_t action_count;
    const int *action_sizes;
    es_puffer_host *host; /* The host fills it in before any call. */

    void *(*share)(es_dict *kwargs); /* What it returns goes in the kwarg "state". */
    void (*unshare)(void *env);
    void *(*make_all)(es_dict *kwargs, int32_t rows, int32_t *count); /* In place of init. */
    void (*close_all)(void *envs);
    void (*init)(void *env, es_dict *kwargs);
    void (*bind)(void *env, void *const *buffers);
    void (*seed)(void *env, uint32_t seed);
    int32_t (*agents)(const void *env);
    void (*reset)(void *env);
    void (*step)(const es_puffer_step *step);
    void (*close)(void *env);
    float *(*log_of)(void *env);
    const es_dict *(*read_log)(const double *sums, double *count);
    const es_dict *(*get)(void *env);
    void (*put)(void *env, es_dict *kwargs);
} es_puffer_definition;

#endif
