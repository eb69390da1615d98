/* A worker's loop: command ring -> driver -> autoreset, time limits, statistics -> segment. */
#ifndef ES_RUNNER_H
#define ES_RUNNER_H

#include "driver.h"

typedef struct es_counters {
    uint64_t steps, episodes;
    double returns; /* The sum over those episodes, for seat 0. */
} es_counters;

typedef struct es_runner {
    /* Zero the runner and fill these, with the head of each run; then allocate. */
    es_rows rows;
    es_driver driver;
    int32_t slot, slots, run_count;
    int64_t max_episode_steps;
    es_run *runs;

    const es_recorder *recorder;
    es_counters counters;
    uint32_t done, answered; /* Commands, and the calls among them. */
    es_width width;
    es_waiter waiter;
    int64_t placed_at;
    int32_t *wide_actions;
    es_turn turn;
    char message[256];
} es_runner;

/* Why es_runner_serve returned. Any other value is a run whose `replaces` must be dealt with. */
enum { ES_IDLE = -1, ES_CALLED = -2 };

/* Functions that return text return NULL for success. */
const char *es_runner_allocate(es_runner *runner, uint64_t entropy);
/* Makes a run's envs now. Otherwise its first command does, so that a worker which replaces a
 * dead one leaves alone the rows that the trainer may be reading. */
const char *es_runner_initialise(es_runner *runner, es_run *run);
void es_runner_free(es_runner *runner);

/* Steps or resets one run. */
const char *es_runner_execute(es_runner *runner, es_op op, es_run *run);
/* Follows the ring for about `duration_ns`, or with 0 until it is empty. A signal ends it sooner.
 * After ES_CALLED, the caller must answer the call, and then es_runner_complete it. */
const char *es_runner_serve(es_runner *runner, int64_t duration_ns, int32_t *why);
/* Reports the next command as done, if there is one. */
bool es_runner_complete(es_runner *runner);
/* Within a long call: shows the pool's owner that this worker is not stuck. */
void es_runner_tick(es_runner *runner);
/* Now and then, moves this worker off a core that another one has. */
void es_runner_place(es_runner *runner, int64_t now_ns);

static inline void es_seed_lane(es_group *group, int lane, uint64_t seed) {
    group->rng[lane] = es_seeded(seed);
    group->draws[lane] = es_hash(~seed);
}

/* Tells the recorder that these lanes' episodes are about to be cut. */
void es_runner_cut(es_runner *runner, es_group *group, uint64_t lanes);
/* Rewrites one env's mask from its state. */
const char *es_runner_refresh_mask(es_runner *runner, es_group *group, int lane);

/* The size of an entry without statistics, given that of the env's state and of its rows. */
size_t es_entry_bytes(size_t state_and_rows, size_t seats);
/* One env's whole state, rows included, and with `statistics` its last episode's. Saving returns
 * the size, and writes if `out` is given. */
size_t es_runner_save(es_runner *runner, es_group *group, int lane, bool statistics, uint8_t *out);
const char *es_runner_load(es_runner *runner, es_group *group, int lane, bool statistics,
                           const uint8_t *in, size_t size);

#endif
