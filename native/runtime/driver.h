/* What the runner calls: a driver steps envs of one kind, and a recorder watches them. */
#ifndef ES_DRIVER_H
#define ES_DRIVER_H

#include "rows.h"

/* Up to ES_BLOCK consecutive envs, each in a lane. */
typedef struct es_group {
    int64_t row;   /* Of lane 0, in the segment. */
    int64_t index; /* Of lane 0, in the trainer's pool, which may span servers. */
    int32_t count;
    int32_t number; /* Among all of this worker's groups. */
    void *state;    /* The driver's, zeroed at first. */
    es_rng rng[ES_BLOCK];

    /* The runner's own. */
    uint64_t over; /* Lanes that await their reset, or whose agent is out of play. */
    uint64_t shown_terminated, shown_truncated; /* What the segment holds. */
    uint64_t going_on;         /* Lanes whose episode has ended, but not their game. */
    uint64_t fresh;            /* Lanes whose episode has changed since a rollout last saw it. */
    int64_t clock, deadline;   /* Steps taken; no time limit falls before the deadline. */
    int64_t started[ES_BLOCK]; /* The clock when each episode began. */
    double *returns;
    uint64_t draws[ES_BLOCK]; /* A second stream, from which rollouts draw actions. */
    uint64_t joined;          /* Lanes whose agent has just joined. `returns` is what it is owed. */
} es_group;

/* What passes between the runner and a driver that steps a whole run at once. */
typedef struct es_moves {
    float *reward;                   /* For each row and seat; these three are zero on entry. */
    uint8_t *terminated, *truncated; /* For each row. */
    uint8_t *idle;                   /* For each env: it awaits its reset, so leave it alone. */
    uint8_t *reset;                  /* For each env: an es_reset_flag, for reset_run. */
    int64_t *lengths;                /* For each env: the runner's count of its episode's steps. */
} es_moves;

/* One worker's envs in one buffer. */
typedef struct es_run {
    int64_t row, count, index;
    es_progress *progress; /* The head ends here. */
    es_group *groups;
    int32_t group_count;
    uint32_t ended, completed;
    bool flagged;  /* The command is a reset, so the `reset` and `seed` columns are current. */
    bool replaces; /* A dead worker had it, and what was set on its envs is yet to be set again. */
    bool initialised, playing, shows_restart;
    void *state;
    double *returns;
    es_moves moves; /* With step_run. */
    /* Calls of an env's close that have returned. Another thread reads it, to report progress. */
    volatile int64_t closed;
} es_run;

/* One group's step. The results are zero on entry. */
typedef struct es_turn {
    float reward[ES_BLOCK * ES_MAX_SEATS] __attribute__((aligned(64)));
    uint8_t terminated[ES_BLOCK], truncated[ES_BLOCK];
    double score[ES_BLOCK]; /* For an env that keeps score. */
    uint64_t idle;          /* Lanes to leave alone: see es_block. */
    const void *action;     /* Lane 0's: int32 when discrete, else as in the segment. */
} es_turn;

/* Hooks that return text return NULL for success. Only a step and a reset are required. */
typedef struct es_driver {
    void *self;
    size_t state_size;  /* Per env. */
    bool whole_blocks;  /* A short group still gets state for ES_BLOCK lanes. */
    bool resets_itself; /* A step that ends an episode has already begun the next. */

    const char *(*init)(void *self, const es_rows *rows, es_run *run);
    void (*close)(void *self, es_run *run);
    /* Around each command, which visits the run's groups in order. */
    const char *(*begin)(void *self, es_run *run, es_op op);
    const char *(*end)(void *self, es_run *run);
    const char *(*step)(void *self, es_group *group, es_turn *turn);
    /* `seed` is NULL to carry on; otherwise the lane's stream has just been seeded with it. */
    const char *(*reset)(void *self, es_group *group, int lane, const uint64_t *seed);
    /* In place of step, for envs of several agents and for those that can only step together. It
     * reads the action column and fills run->moves. It may set `alive` for an agent that joins. */
    const char *(*step_run)(void *self, es_run *run);
    /* With step_run, reset gets each env's first row, or else this gets all of the envs at once.
     * Either finds `alive` set, and clears it for the agents that are not in play yet. */
    const char *(*reset_run)(void *self, es_run *run);
    /* Without it, a driver of envs that have masks writes their bits as it steps and resets. */
    void (*mask)(void *self, es_group *group, int lane, uint64_t *bits);
    void (*get)(void *self, es_group *group, int lane, int32_t value, void *out);
    const char *(*put)(void *self, es_group *group, int lane, int32_t value, const void *in);
    void (*render)(void *self, es_group *group, int lane, uint8_t *rgb);
    size_t (*save)(void *self, es_group *group, int lane, void *out);
    const char *(*load)(void *self, es_group *group, int lane, const void *in, size_t size);
} es_driver;

/* `lanes` has a bit for each lane concerned; filler steps are never among them. */
typedef struct es_recorder {
    void *self;
    /* Before a step: the rows hold the observations, masks and players that the policy saw. */
    void (*decided)(void *self, const es_rows *rows, const es_group *group, uint64_t lanes,
                    const es_turn *turn);
    /* After it, and before any autoreset: the rows hold the next ones, final ones included, and
     * the turn's flags are 0 or 1 with the time limit applied. */
    void (*stepped)(void *self, const es_rows *rows, const es_group *group, uint64_t lanes,
                    const es_turn *turn);
    /* A reset, put or restore is about to cut these episodes, or recording is about to stop.
     * The rows are still as the last step left them. */
    void (*cut)(void *self, const es_rows *rows, const es_group *group, uint64_t lanes);
    /* Before a command is reported complete. */
    const char *(*flush)(void *self);
    int32_t *ticks; /* Set by the runner. A recorder that waits bumps it, as es_runner_tick does. */
} es_recorder;

/* Runs the statement that follows once for each set bit of `lanes`, lowest first. */
#define ES_EACH_LANE(lane, lanes)                                                                  \
    for (uint64_t left_ = (lanes), lane; left_ && (lane = (uint64_t)__builtin_ctzll(left_), 1);    \
         left_ &= left_ - 1)

static inline uint64_t es_all_lanes(int32_t count) { return UINT64_MAX >> (ES_BLOCK - count); }

#endif
