/* Its close takes 0.6 s, then makes a file in $CLOSED that is named after its index, plus 1. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "envserver.h"

static void reset(es_env *env) { *(int32_t *)env->state = 1; }

static void step(es_env *env) { (void)env; }

static void finish(es_env *env) {
    if (!*(int32_t *)env->state)
        return;
    char path[4096];
    nanosleep(&(struct timespec){0, 600000000}, NULL);
    snprintf(path, sizeof path, "%s/%d", getenv("CLOSED"), (int)env->index + 1);
    fclose(fopen(path, "w"));
}

ES_EXPORT(.name = "slow_to_close",
          .spec = {.obs = {{"obs", ES_INT32, {1}}},
                   .actions = {.n = 4},
                   .state_size = sizeof(int32_t)},
          .reset = reset, .step = step, .close = finish);
