/* One worker's steps -> a queue of open decisions per env and seat -> n-step rows -> the store.
 *
 * A worker keeps its own copy of each frame that an open decision shows. So however long it has
 * been away, it can log the frame again, and no row depends on what others wrote meanwhile. */
#ifndef ES_RECORDING_H
#define ES_RECORDING_H

#include "driver.h"
#include "store.h"

/* Until a row is stored, its views hold pointers to these in place of positions. */
typedef struct es_frame {
    int64_t position; /* Where it was last logged, or -1. */
    int32_t users, leaf;
    struct es_frame *next_spare, *next_made;
    uint8_t bytes[];
} es_frame;

/* A ring of up to n_step decisions. A decision is the start of its row, up to the flags. */
typedef struct es_queue {
    uint16_t oldest, length;
    uint8_t next_flags;
    bool is_captured; /* The frames that its env shows now are the queue's latest. */
} es_queue;

typedef struct es_recorded_group {
    size_t first_env;
    uint64_t went_on; /* Lanes whose episode ended at `clock` with no reset, as at a lost life. */
    int64_t clock;
} es_recorded_group;

/* Zero it and fill the fields down to `leaves`; then allocate. */
typedef struct es_recording {
    es_store *store;
    int32_t n_step, seats;
    double gamma;
    int64_t wanted_reach; /* The bytes that its pool logs while one frame is in use. */
    es_column mask, action, extras, reward, discount, step_reward, player;
    int32_t leaf_count;
    es_column leaves[ES_MAX_LEAVES]; /* In the pool's order. */

    es_recorder recorder;
    es_recorded_group *groups;
    double *powers; /* Of gamma. */
    es_queue *queues;
    uint8_t *decisions;
    double *rewards;   /* What has accrued to each decision. */
    es_frame **latest; /* For each queue, the frames that its seat last saw. */
    int64_t *last_row; /* For each queue, the serial number of its newest stored row. */
    uint8_t *all_legal, *scratch;

    uint8_t *staged;
    size_t *staged_queues;
    int64_t staged_count, staged_limit;

    es_frame *made, *spare[ES_MAX_LEAVES];
    es_frame *retired; /* Staged rows may still point to these. */
    const char *error;
} es_recording;

/* `counts` has the envs in each of this worker's runs. False if memory is short. */
bool es_recording_allocate(es_recording *recording, const int64_t *counts, int32_t runs,
                           int32_t mask_size);
void es_recording_free(es_recording *recording);

#endif
