/* ENV_NAME: walk along a corridor to a goal, which lies somewhere new in each episode. */
#include "envserver.h"

enum { LEFT, RIGHT }; /* The actions. */
enum { LENGTH };      /* The options, in the order of .options below. */

/* Each env has one of these. Keep all that changes in here, and nothing in globals. */
typedef struct corridor {
    int32_t length, position, goal;
} corridor;

static void observe(es_env *env) {
    const corridor *state = env->state;
    float *obs = env->obs[0];
    obs[0] = (float)state->position / (float)state->length;
    obs[1] = (float)state->goal / (float)state->length;
}

/* Draw from env->rng, never from rand(), and a seed will give the same run every time. */
static void reset(es_env *env) {
    corridor *state = env->state;
    state->length = (int32_t)env->options[LENGTH].number;
    state->position = state->length / 2;
    do
        state->goal = (int32_t)es_below(env->rng, (uint32_t)state->length);
    while (state->goal == state->position);
    observe(env);
}

/* Say what happened. The server resets finished envs, and applies the time limit. */
static void step(es_env *env) {
    corridor *state = env->state;
    int32_t next = state->position + (env->action[0] == RIGHT ? 1 : -1);
    if (next >= 0 && next < state->length)
        state->position = next;
    env->terminated = state->position == state->goal;
    env->reward[0] = env->terminated ? 1.0f : -0.01f;
    observe(env);
}

ES_EXPORT(.name = "ENV_NAME", .summary = "Walk along a corridor to the goal",
          .spec = {.obs = {{.name = "obs", .dtype = ES_FLOAT32, .shape = {2}, .low = 0, .high = 1}},
                   .actions = {.n = 2},
                   .max_episode_steps = 100,
                   .state_size = sizeof(corridor)},
          .options = {{.name = "length", .kind = ES_INTEGER, .number = 9, .min = 2, .max = 1000}},
          .reset = reset, .step = step,
          .plain_state = true /* The state holds no pointers, so snapshots can copy it. */);
