/* A pool's segment as C sees it: one column per field, one row per env. See shm/columns.py. */
#ifndef ES_ROWS_H
#define ES_ROWS_H

#include "control.h"
#include "envserver.h"

#define ES_MAX_LEAVES 64 /* Arrays in one observation. */

typedef enum es_autoreset { ES_SAME_STEP, ES_NEXT_STEP, ES_DISABLED } es_autoreset;
typedef enum es_reset_flag { ES_KEEP, ES_CARRY_ON, ES_RESEED } es_reset_flag;

/* The columns that C reaches by name, as (type, member, name). */
#define ES_COLUMNS(X)                                                                              \
    X(void, action, "action")                                                                      \
    X(uint8_t, reset, "reset")                                                                     \
    X(uint64_t, seed, "seed")                                                                      \
    X(uint8_t, extras, "extras")                                                                   \
    X(float, reward, "reward")                                                                     \
    X(double, exact_reward, "exact_reward")                                                        \
    X(uint8_t, terminated, "terminated")                                                           \
    X(uint8_t, truncated, "truncated")                                                             \
    X(uint8_t, restarted, "restarted")                                                             \
    X(uint8_t, alive, "alive")                                                                     \
    X(int32_t, player, "player")                                                                   \
    X(uint64_t, mask_bits, "mask_bits")                                                            \
    X(uint8_t, mask, "mask")                                                                       \
    X(uint8_t, stepped, "stepped")                                                                 \
    X(uint8_t, packed_infos, "packed_infos")                                                       \
    X(double, last_returns, "last.returns")                                                        \
    X(int64_t, last_lengths, "last.lengths")                                                       \
    X(int32_t, ended_rows, "ended.rows")                                                           \
    X(uint8_t, ended_terminated, "ended.terminated")                                               \
    X(double, ended_returns, "ended.returns")                                                      \
    X(int64_t, ended_lengths, "ended.lengths")                                                     \
    X(int32_t, ended_player, "ended.player")                                                       \
    X(uint8_t, ended_env_over, "ended.env_over")                                                   \
    X(uint8_t, ended_game_over, "ended.game_over")

/* A column of the ended table that keeps another's row as the episode ends. */
typedef struct es_final {
    uint8_t *to;
    const uint8_t *from;
    size_t bytes;
} es_final;

typedef struct es_rows {
    es_control control;
    es_autoreset autoreset;
    int32_t agents; /* Consecutive rows that are one env. */
    int32_t seats, leaves, infos, finals;
    es_dtype action_dtype; /* uint8 or int32 when discrete; float32 or float64 when not. */
    int32_t action_size;
    const int32_t *action_low, *action_high; /* Per component, inclusive; NULL unless discrete. */
    int32_t mask_size, mask_words;           /* Zero with masks off. */
    bool packed_actions;                     /* An action is any row of bytes. */
    size_t packed_infos_bytes;

    /* A pointer is NULL where the pool has no such column. */
#define ES_MEMBER(type, member, name) type *member;
    ES_COLUMNS(ES_MEMBER)
#undef ES_MEMBER
    uint8_t *obs[ES_MAX_LEAVES], *info[ES_MAX_FIELDS];
    size_t obs_bytes[ES_MAX_LEAVES], info_bytes[ES_MAX_FIELDS];
    es_final final[ES_MAX_LEAVES + ES_MAX_FIELDS + 8];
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
