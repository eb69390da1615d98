/* A worker's loop: command ring -> driver -> autoreset, time limits, statistics -> segment. */
#ifndef ES_RUNNER_H
#define ES_RUNNER_H

#include "driver.h"

typedef struct es_counters {
    uint64_t steps, episodes;
    double returns; /* The sum over those episodes, for seat 0. */
} es_counters;

typedef struct es_runner {
    /* Zero the runner and fill these, with each run's row, count and index; then allocate. */
    es_rows rows;
    es_driver driver;
    int32_t slot, slots, buffers;
    int64_t max_episode_steps;
    es_run runs[ES_MAX_BUFFERS];

    const es_recorder *recorder;
    es_counters counters;
    uint32_t ticket; /* The last one completed. */
    es_width width;
    es_waiter waiter;
    int64_t placed_at;
    int32_t *wide_actions;
    es_turn turn;
    char message[256];
} es_runner;

/* Functions that return text return NULL for success. */
const char *es_runner_allocate(es_runner *runner, uint64_t entropy);
/* Makes the envs now. Otherwise each run's first command does, so that a worker which replaces a
 * dead one leaves alone the rows that the trainer may be reading. */
const char *es_runner_initialise(es_runner *runner);
void es_runner_free(es_runner *runner);

/* Steps or resets one buffer. */
const char *es_runner_execute(es_runner *runner, es_op op, int32_t buffer);
/* Follows the ring for about `duration_ns`, or until a signal or an order. For an order it sets
 * *order to the id, and the caller must carry it out and then call es_runner_complete. */
const char *es_runner_serve(es_runner *runner, int64_t duration_ns, uint64_t *order);
void es_runner_complete(es_runner *runner);

/* Tells the recorder that these lanes' episodes are about to be cut. */
void es_runner_cut(es_runner *runner, es_group *group, uint64_t lanes);
/* Rewrites one env's mask from its state. */
const char *es_runner_refresh_mask(es_runner *runner, es_group *group, int lane);

/* One env's whole state, rows included. Saving returns the size, and writes if `out` is given. */
size_t es_runner_save(es_runner *runner, es_group *group, int lane, uint8_t *out);
const char *es_runner_load(es_runner *runner, es_group *group, int lane, const uint8_t *in,
                           size_t size);

#endif
