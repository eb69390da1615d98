/* The driver for PufferLib envs, and a trial that learns what one needs before any pool exists. */
#ifndef ES_HOSTED_H
#define ES_HOSTED_H

#include <setjmp.h>

#include "../../pufferlib/es_pufferlib.h"
#include "driver.h"

typedef struct es_env_array es_env_array; /* The envs of one run. */

typedef struct es_hosted {
    /* Zero it and fill these. */
    const es_puffer_definition *definition;
    es_dict kwargs; /* Its items come from malloc, since an env may add to them. */
    int64_t seed;   /* For my_init, as the `seed` of a PufferLib env's constructor. */
    int32_t agents; /* For the trial: 0 if the env decides. */
    int32_t observation_size, action_size;
    double action_low, action_high; /* Box actions are clipped to these. */

    /* These too, before the driver is used. */
    int64_t pool_envs;
    bool alone;                /* This is the pool's only worker. */
    bool keeps_terminals;      /* The env never clears its terminals, so the driver does. */
    const char *const *values; /* What get and put reach. */

    const es_rows *rows;
    es_env_array *arrays, *array; /* A list of them all, and the one that a command is for. */
    bool shared;
    const char *putting; /* Until my_put asks for it. */
    void *put_target;    /* The env in my_put. */
    jmp_buf escape;
    char message[1024];
} es_hosted;

es_driver es_hosted_driver(es_hosted *hosted);

/* The means since the last call, and how many samples they are of. NULL if memory ran out. */
const es_dict *es_hosted_take_log(es_hosted *hosted, double *count);

/* Makes and steps one env, and writes a line to `out` for each thing learnt. It may crash and it
 * frees nothing, so call it in a process that exists for that. */
void es_hosted_trial(es_hosted *hosted, int out);

/* ---- Shared by the driver and the trial. ---- */

/* One env's bytes in one of its buffers. */
size_t es_hosted_bytes(const es_hosted *hosted, int buffer);
void es_hosted_share(es_hosted *hosted);
void es_hosted_init(es_hosted *hosted, void *env, int64_t number);

#endif
