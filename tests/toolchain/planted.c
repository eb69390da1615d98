/* A sound env, but for the fault that its option "fault" names, or that a macro adds. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "envserver.h"

#ifdef OLD_ABI
#undef ES_ABI_VERSION
#define ES_ABI_VERSION 99
#endif

#define PLANTED(name) (!strcmp(env->options[0].text, name))

typedef struct state {
    int32_t tick, episodes;
    void *heap;
} state;

static void observe(es_env *env) {
    static int32_t calls;
    const state *own = env->state;
    float *obs = env->obs[0];
    bool late = own->tick == 5;
    obs[0] = (float)es_uniform(env->rng, 0, 1);
    obs[1] = PLANTED("nan") && late             ? NAN
             : PLANTED("final_outside") && late ? 1.5f
             : PLANTED("pid")                   ? (float)(getpid() % 9973) / 9973
             : PLANTED("global")                ? (float)(calls++ % 101) / 101
             : PLANTED("leftover")              ? 1 / (float)own->episodes
                                                : 0;
#ifdef RAND
    obs[1] = (float)rand() / (float)RAND_MAX;
#endif
    if (PLANTED("integer"))
        memcpy(obs, &own->tick, sizeof own->tick);
    if (late && PLANTED("past_row"))
        obs[2] = 0;
    if (late && PLANTED("before_row"))
        obs[-1] = 0;
    if (late && PLANTED("past_state"))
        ((int32_t *)env->state)[4] = 0;
}

static const char *init(es_env *env) {
    if (PLANTED("crash")) {
        printf("the map is missing\n");
        raise(SIGSEGV);
    }
    if (PLANTED("exit"))
        exit(0);
    return PLANTED("refusal") ? "the map is missing" : NULL;
}

static void reset(es_env *env) {
    state *own = env->state;
    *own = (state){0, own->episodes + 1, PLANTED("pointer") ? malloc(8) : NULL};
    observe(env);
}

static void step(es_env *env) {
    env->terminated = ++((state *)env->state)->tick == 5;
    env->reward[PLANTED("past_reward")] = PLANTED("nan_reward") ? NAN : 1;
    while (PLANTED("hang"))
        pause();
    if (PLANTED("slow"))
        nanosleep(&(struct timespec){0, 2000000}, NULL);
    if (PLANTED("unnamed_log"))
        es_log(env->log, 2, 1);
    if (PLANTED("wrong_actions"))
        env->reward[0] = env->box_action[0];
    if (!PLANTED("blind"))
        observe(env);
}

static void mask(const es_env *env, uint64_t *bits) {
    if (!PLANTED("empty_mask") || ((const state *)env->state)->tick != 3)
        es_allow(bits, 1);
    if (PLANTED("past_mask"))
        es_allow(bits, 3);
}

static void render(const es_env *env, uint8_t *rgb) { rgb[PLANTED("past_picture") ? 3 : 2] = 255; }

ES_EXPORT(.name = "planted",
          .spec = {.obs = {{"obs", ES_FLOAT32, {2}, 0, 1}},
                   .actions = {.n = 3},
                   .state_size = sizeof(state),
                   .render_height = 1,
                   .render_width = 1},
          .options = {{"fault", ES_STRING}}, .init = init, .reset = reset, .step = step,
          .mask = mask, .render = render, .plain_state = true);
