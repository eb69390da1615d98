/* A pool's segment as C sees it: one column per field, one row per env. layout.py places them. */
#ifndef ES_ROWS_H
#define ES_ROWS_H

#include "doorbell.h"
#include "envserver.h"

#define ES_MAX_LEAVES 64 /* Arrays in one observation. */

typedef enum es_autoreset { ES_SAME_STEP, ES_NEXT_STEP, ES_DISABLED } es_autoreset;
typedef enum es_reset_flag { ES_KEEP, ES_CARRY_ON, ES_RESEED } es_reset_flag;

/* A pointer is NULL where the pool has no such column. */
typedef struct es_rows {
    es_control *control;
    es_autoreset autoreset;
    int32_t seats, leaves;
    size_t obs_bytes[ES_MAX_LEAVES];
    es_dtype action_dtype; /* uint8 or int32 when discrete; float32 or float64 when not. */
    int32_t action_size;
    const int32_t *action_low, *action_high; /* Per component, inclusive; NULL unless discrete. */
    int32_t mask_size, mask_words;           /* Zero with masks off. */

    /* Written by the pool's owner while the buffer is idle. */
    void *action;
    uint8_t *reset; /* An es_reset_flag. */
    uint64_t *seed;

    /* Written by the row's worker during a command. */
    uint8_t *obs[ES_MAX_LEAVES];
    float *reward;
    double *exact_reward; /* For envs whose rewards are float64: the driver writes it. */
    uint8_t *terminated, *truncated, *restarted;
    int32_t *player;
    uint64_t *mask_bits;
    uint8_t *mask;
    double *last_returns;
    int64_t *last_lengths; /* Zero: no episode has finished. */

    /* The ended table. A run's episodes are packed from its first row on; its slot counts them. */
    int32_t *ended_rows, *ended_player;
    uint8_t *ended_obs[ES_MAX_LEAVES];
    uint64_t *ended_mask_bits;
    uint8_t *ended_mask, *ended_terminated;
    double *ended_returns;
    int64_t *ended_lengths;

    /* A run's rows of `notes` hold a uint32 length, then that many bytes that the driver wrote. */
    uint8_t *notes;
    size_t notes_bytes;
} es_rows;

static inline size_t es_dtype_bytes(es_dtype dtype) {
    switch (dtype) {
    case ES_FLOAT64:
    case ES_INT64:
        return 8;
    case ES_FLOAT32:
    case ES_INT32:
        return 4;
    case ES_INT16:
        return 2;
    default:
        return 1;
    }
}

static inline bool es_allows(const uint64_t *bits, int32_t action) {
    return bits[action / 64] >> (action % 64) & 1;
}

#endif
