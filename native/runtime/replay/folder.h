/* One worker's steps -> a queue of open decisions per env and seat -> n-step rows -> the store.
 *
 * A row is: obs, action, next_obs, reward, discount, then the player and the next mask where the
 * pool has them. envserver/replay/rows.py names the same bytes. */
#ifndef ES_FOLDER_H
#define ES_FOLDER_H

#include "driver.h"
#include "store.h"

/* A ring of up to n_step decisions. */
typedef struct es_queue {
    uint16_t oldest, length;
} es_queue;

/* Zero it and fill the fields down to `leaf_at`; then allocate. */
typedef struct es_folder {
    es_store *store;
    int32_t n_step, seats;
    double gamma;
    size_t obs_bytes, action_bytes, mask_bytes;
    size_t leaf_at[ES_MAX_LEAVES]; /* Where each of the pool's leaves lies within an obs. */

    es_recorder recorder;
    size_t *first_env; /* By group number. */
    double *powers;    /* Of gamma. */
    es_queue *queues;
    uint8_t *decisions; /* An obs and an action each. */
    double *rewards;    /* What has accrued to each decision. */
    uint8_t *masks;     /* With seats: that of each queue's newest decision. */
    uint8_t *all_legal;
    uint8_t *staged;
    int64_t staged_count, staged_limit;
    const char *error;
} es_folder;

/* `counts` has this worker's envs in each buffer. False if memory is short. */
bool es_folder_allocate(es_folder *folder, const int64_t *counts, int32_t buffers,
                        int32_t mask_size);
void es_folder_free(es_folder *folder);

#endif
