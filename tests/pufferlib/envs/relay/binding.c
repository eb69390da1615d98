#include "relay.h"

#define OBS_SIZE 5
#define NUM_ATNS 2
#define ACT_SIZES {4, 2}
#define OBS_TENSOR_T IntTensor
#define MY_ACTION_MASK 6
#define MY_SHARED
#define MY_GET
#define MY_PUT
#define Env Relay
#include "vecenv.h"

void *my_shared(Env *env, Dict *kwargs) {
    (void)env;
    int *table = malloc(sizeof *table);
    DictItem *base = dict_get_unsafe(kwargs, "base");
    *table = base ? (int)base->value : 100;
    return table;
}

void my_shared_close(Env *env) { free((void *)env->table); }

void my_init(Env *env, Dict *kwargs) {
    env->num_agents = (int)dict_get(kwargs, "players")->value;
    env->horizon = (int)dict_get(kwargs, "horizon")->value;
    env->table = dict_get(kwargs, "state")->ptr;
    env->stride = 1;
}

void my_log(Log *log, Dict *out) {
    dict_set(out, "length", log->length);
    dict_set(out, "total", log->total);
}

void *my_get(Env *env, Dict *out) {
    dict_set_int(out, "tick", env->tick);
    dict_set_int(out, "stride", env->stride);
    dict_set_int(out, "bonus", env->bonus);
    return NULL;
}

int my_put(Env *env, Dict *kwargs) {
    int stride = (int)dict_get(kwargs, "stride")->value;
    int bonus = (int)dict_get(kwargs, "bonus")->value;
    if (stride < 0)
        return 1;
    env->stride = stride;
    env->bonus = bonus;
    return 0;
}

#ifdef MY_VEC_INIT
Env *my_vec_init(int *count, int *starts, int *counts, Dict *vec_kwargs, Dict *kwargs) {
    *count =
        (int)(dict_get(vec_kwargs, "total_agents")->value / dict_get(kwargs, "players")->value);
    starts[0] = 0;
    counts[0] = *count;
    Env *envs = calloc((size_t)*count, sizeof *envs);
    for (int i = 0; i < *count; i++)
        my_init(&envs[i], kwargs);
    return envs;
}
#endif
