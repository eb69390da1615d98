/* An env in the style of PufferLib 5.0. Each agent is paid the fare that its action picks, and
 * observes: its total, the tick, a random number, and the length of the option `route`. Agent 0
 * ends the trip with the last fare. At the horizon it restarts without a word. */
#pragma once
#include <assert.h>

#include "raylib.h"
typedef float obs_t;
#include "pufferenv.h"

#define OBS_SIZE 2 + 2
#define NUM_ATNS 1
#define ACT_SIZES {3}

struct Log {
    float length, n;
};

struct Env {
    Log log;
    Agent agents[4];
    int tag, boundary_reached, num_agents;
    unsigned rng;
    int tick, horizon, route;
    float fares[3];
    PvaClip *mascot;
};

void puf_init(Env *env, Dict *kwargs) {
    env->num_agents = dict_get(kwargs, "num_agents");
    env->horizon = dict_get(kwargs, "horizon");
    env->route = strlen(dict_get_str(kwargs, "route"));
    DictItem *fares = dict_find(kwargs, "fares");
    assert(fares->len == 3 && "it takes three fares");
    for (int i = 0; i < 3; i++)
        env->fares[i] = bf16_to_f32(f32_to_bf16(fares->values[i])) * dict_get(kwargs, "paying");
    env->agents[0].action_mask = NULL;
}

static void observe(Env *env) {
    for (int i = 0; i < env->num_agents; i++) {
        env->rng ^= env->rng << 13, env->rng ^= env->rng >> 17, env->rng ^= env->rng << 5;
        env->agents[i].observations[1] = env->tick;
        env->agents[i].observations[2] = env->rng % 9973;
        env->agents[i].observations[3] = env->route;
#ifdef TIDES /* The other choices keep what the host set. */
        env->agents[i].action_mask[1] = env->tick % 2;
#endif
    }
}

void puf_reset(Env *env) {
    env->tick = 0;
    for (int i = 0; i < env->num_agents; i++)
        env->agents[i].observations[0] = 0;
    observe(env);
}

void puf_step(Env *env) {
    if (IsWindowReady() && IsKeyDown(KEY_LEFT_SHIFT))
        env->agents[0].actions[0] = GetGamepadButtonPressed();
    const bool landed = env->agents[0].actions[0] == 2;
    for (int i = 0; i < env->num_agents; i++) {
        Agent *agent = &env->agents[i];
        agent->observations[0] += agent->rewards[0] += env->fares[(int)agent->actions[0]];
        if (landed)
            agent->terminals[0] = 1;
    }
    if (++env->tick == env->horizon || landed) {
        env->log.length += env->tick;
        env->log.n++;
        puf_reset(env);
    } else {
        observe(env);
    }
}

void puf_log(Log *log, Dict *out) {
    dict_set(out, "length", log->length);
    dict_set(out, "n", log->n);
}

void puf_render(Env *env) {
    env->mascot = pva_load_clip("ferry.pva");
    DrawModel(env->mascot->model, (Vector3){0}, 1, WHITE);
    puf_web_vsync();
}

void puf_close(Env *env) { pva_unload_clip(env->mascot); }

#ifdef MY_VEC_INIT
Env *my_vec_init(int *count, int *starts, int *counts, Dict *vec_kwargs, Dict *kwargs) {
    Dict copy;
    dict_copy(&copy, kwargs);
    *count = counts[0] = dict_get(vec_kwargs, "total_agents") / dict_get(&copy, "num_agents");
    Env *envs = calloc(*count, sizeof *envs);
    for (int i = 0; i < *count; i++)
        puf_init(&envs[i], &copy);
    dict_clear(&copy);
    return envs;
}
#endif
