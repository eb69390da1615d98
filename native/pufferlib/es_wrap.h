/* What the contracts do alike with an `Env`. ES_CONTRACT says which one is in use. */
#ifndef ES_WRAP_H
#define ES_WRAP_H

/* PufferLib's own headers bring these in, and bindings lean on that. */
#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>

#include "es_dict.h"

#ifndef ES_PUFFER_NAME
#error "build a PufferLib env with `envserver build`, which also makes its restarts visible"
#endif

/* `envserver build` has c_reset set this. */
bool es_puffer_restarted;

#if ES_CONTRACT < 5
#define ES_FIELD(name) (((Env *)0)->name)
#else
#define ES_FIELD(name) (((Agent *)0)->name)
#endif
#define ES_DTYPE(name)                                                                             \
    _Generic(ES_FIELD(name)[0],                                                                    \
        float: "float32",                                                                          \
        double: "float64",                                                                         \
        bool: "bool",                                                                              \
        char: "int8",                                                                              \
        signed char: "int8",                                                                       \
        unsigned char: "uint8",                                                                    \
        short: "int16",                                                                            \
        unsigned short: "uint16",                                                                  \
        int: "int32",                                                                              \
        unsigned: "uint32",                                                                        \
        long: "int64",                                                                             \
        unsigned long: "uint64",                                                                   \
        long long: "int64",                                                                        \
        unsigned long long: "uint64")

#if ES_CONTRACT < 5
static void es_bind(void *state, void *const *buffers) {
    Env *env = state;
    env->observations = buffers[ES_OBSERVATIONS];
    env->actions = buffers[ES_ACTIONS];
    env->rewards = buffers[ES_REWARDS];
    env->terminals = buffers[ES_TERMINALS];
#ifdef MY_ACTION_MASK
    env->action_mask = buffers[ES_MASK];
#endif
}

static inline __attribute__((always_inline)) void es_step_each(es_puffer_step step, int agents,
                                                               int action_size) {
    for (int64_t i = 0; i < step.count; i++) {
        Env *env = (Env *)step.envs + i;
        for (int k = 0; k < agents * action_size; k++)
            env->actions[k] = *step.actions++;
        for (int agent = 0; ES_CONTRACT == 4 && agent < agents; agent++)
            env->rewards[agent] = env->terminals[agent] = 0;
        es_puffer_restarted = false;
        c_step(env);
        step.restarted[i] = es_puffer_restarted;
        for (int agent = 0; agent < agents; agent++) {
            *step.rewards++ = env->rewards[agent];
            *step.terminals++ = env->terminals[agent] != 0;
        }
    }
}

static void es_step(const es_puffer_step *step) {
    if (step->agents == 1 && step->action_size == 1)
        es_step_each(*step, 1, 1);
    else
        es_step_each(*step, step->agents, step->action_size);
}

static void es_reset(void *env) { c_reset(env); }
static void es_close(void *env) { c_close(env); }
#endif

#if ES_CONTRACT > 3 && defined(MY_VEC_INIT)
Env *my_vec_init(int *count, int *starts, int *counts, es_dict *vec_kwargs, es_dict *kwargs);
static void *es_make_all(es_dict *kwargs, int32_t rows, int32_t *count) {
    es_item items[] = {{"total_agents", rows},
                       {"num_buffers", 1},
                       {"num_threads", 1},
                       {"num_policies", 1},
                       {"hist_policy_percent", 0}};
    const int size = sizeof items / sizeof *items;
    int starts[2] = {0}, counts[2] = {0};
    return my_vec_init(count, starts, counts, &(es_dict){items, size, size}, es_kwargs = kwargs);
}
#endif

#if ES_CONTRACT > 3 && defined(MY_VEC_CLOSE)
void my_vec_close(Env *envs);
static void es_close_all(void *envs) { my_vec_close(envs); }
#endif

static float *es_log_of(void *env) { return (float *)&((Env *)env)->log; }

static void es_call_my_log(Log *means, es_dict *out);

static const es_dict *es_read_log(const double *sums, double *count) {
    Log means;
    es_dict *out = es_fresh_output();
    *count = sums[offsetof(Log, n) / sizeof(float)];
    for (size_t i = 0; *count && i < sizeof means / sizeof(float); i++)
        ((float *)&means)[i] = (float)(sums[i] / *count);
    if (*count)
        es_call_my_log(&means, out);
    return out;
}

#define ES_PUFFER_EXPORT __attribute__((visibility("default"))) es_puffer_definition
#define ES_PUFFER_COMMON                                                                           \
    .abi_version = ES_PUFFER_ABI_VERSION, .contract = ES_CONTRACT, .name = ES_PUFFER_NAME,         \
    .env_bytes = sizeof(Env), .log_floats = sizeof(Log) / sizeof(float),                           \
    .item_bytes = {sizeof *ES_FIELD(observations), sizeof *ES_FIELD(actions),                      \
                   sizeof *ES_FIELD(rewards), sizeof *ES_FIELD(terminals), 1},                     \
    .observation_dtype = ES_DTYPE(observations), .action_dtype = ES_DTYPE(actions),                \
    .host = &es_host, .bind = es_bind, .reset = es_reset, .step = es_step, .close = es_close,      \
    .log_of = es_log_of, .read_log = es_read_log

#endif
