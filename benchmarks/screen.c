/* An env whose observation is a 4K picture, for the cost of opening a pool. */
#include "envserver.h"

static void reset(es_env *env) { *(uint8_t *)env->obs[0] = 0; }
static void step(es_env *env) { *(uint8_t *)env->obs[0] += 1; }

ES_EXPORT(.name = "Screen",
          .spec = {.obs = {{.name = "obs", .dtype = ES_UINT8, .shape = {2160, 3840, 3}}},
                   .actions = {.n = 2}},
          .reset = reset, .step = step);
