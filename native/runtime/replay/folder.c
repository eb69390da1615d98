#include "folder.h"

#include <math.h>
#include <stdlib.h>

#include "masks.h"

#define STAGED_BYTES (128 << 10) /* The most that goes in under one hold of the store's lock. */

/* What the rows of a queue bootstrap from. */
typedef struct successor {
    const uint8_t *obs;  /* NULL: the env's, in the pool's segment. */
    const uint8_t *mask; /* Packed. */
    bool terminal;
} successor;

/* `seats` is passed apart from the folder, so that the compiler makes a copy for one seat. */
typedef struct place {
    es_folder *folder;
    const es_rows *rows;
    int64_t row;
    size_t queues; /* The env's first. */
    int32_t seats;
} place;

ES_INLINE place place_of(es_folder *folder, const es_rows *rows, const es_group *group,
                         uint64_t lane, int32_t seats) {
    size_t env = folder->first_env[group->number] + lane;
    return (place){folder, rows, group->row + (int64_t)lane, env * (size_t)seats, seats};
}

/* A put or restore that was refused can leave a player who does not exist. */
ES_INLINE int32_t mover(place at) {
    uint32_t player = at.seats > 1 ? (uint32_t)at.rows->player[at.row] : 0;
    return player < (uint32_t)at.seats ? (int32_t)player : 0;
}

ES_INLINE const uint8_t *current_mask(place at) {
    return at.folder->mask_bytes ? (const uint8_t *)es_mask_row(at.rows, at.row) : NULL;
}

/* The index of the decision that is `age` after a queue's oldest. */
ES_INLINE size_t entry_of(const es_folder *folder, size_t queue, int32_t age) {
    int32_t turn = folder->queues[queue].oldest + age;
    return queue * (size_t)folder->n_step +
           (size_t)(turn < folder->n_step ? turn : turn - folder->n_step);
}

ES_INLINE uint8_t *decision_at(const es_folder *folder, size_t entry) {
    return folder->decisions + entry * (folder->obs_bytes + folder->action_bytes);
}

ES_INLINE void copy_obs(place at, uint8_t *out) {
    const es_rows *rows = at.rows;
    for (int32_t leaf = 0, leaves = rows->leaves; leaf < leaves; leaf++) {
        size_t bytes = rows->obs_bytes[leaf];
        es_copy(out + at.folder->leaf_at[leaf], rows->obs[leaf] + (size_t)at.row * bytes, bytes);
    }
}

static const char *flush(void *self) {
    es_folder *folder = self;
    if (folder->staged_count &&
        es_store_add(folder->store, folder->staged, folder->staged_count, NULL))
        folder->error = "the replay's lock is broken; does the env write outside its rows?";
    folder->staged_count = 0;
    return folder->error;
}

/* Makes a row of the seat's oldest decision, with the rewards of all those in its queue. */
ES_INLINE void emit(place at, int32_t seat, successor next) {
    es_folder *folder = at.folder;
    const size_t index = at.queues + (size_t)seat, obs_bytes = folder->obs_bytes;
    const size_t decision_bytes = obs_bytes + folder->action_bytes;
    es_queue *queue = &folder->queues[index];
    double sum = 0;
    for (int32_t age = 0; age < queue->length; age++)
        sum += folder->powers[age] * folder->rewards[entry_of(folder, index, age)];
    const float reward = (float)sum;
    const float discount = next.terminal ? 0 : (float)folder->powers[queue->length];
    const uint8_t *decision = decision_at(folder, entry_of(folder, index, 0));
    uint8_t *out = folder->staged + (size_t)folder->staged_count++ * folder->store->row_bytes;
    queue->oldest = queue->oldest + 1 < folder->n_step ? queue->oldest + 1 : 0;
    queue->length--;

    es_copy(out, decision, obs_bytes);
    es_copy(out + obs_bytes, decision + obs_bytes, decision_bytes - obs_bytes);
    out += decision_bytes;
    if (next.obs)
        es_copy(out, next.obs, obs_bytes);
    else
        copy_obs(at, out);
    out += obs_bytes;
    memcpy(out, &reward, 4);
    memcpy(out + 4, &discount, 4);
    out += 8;
    if (at.seats > 1) {
        memcpy(out, &seat, 4);
        out += 4;
    }
    if (next.mask)
        es_copy(out, discount == 0 ? folder->all_legal : next.mask, folder->mask_bytes);
    if (folder->staged_count == folder->staged_limit)
        flush(folder);
}

/* Empties an env's queues. Unless the episode terminated, the seat to move bootstraps from what
 * it now sees, and each other from its own newest decision, whose outcome stays unknown. */
static void close_episode(place at, bool terminated) {
    es_folder *folder = at.folder;
    for (int32_t seat = 0; seat < at.seats; seat++) {
        const size_t index = at.queues + (size_t)seat;
        es_queue *queue = &folder->queues[index];
        successor next = {NULL, current_mask(at), terminated};
        if (!terminated && at.seats > 1 && seat != at.rows->player[at.row] && queue->length) {
            next.obs = decision_at(folder, entry_of(folder, index, --queue->length));
            next.mask = next.mask ? folder->masks + index * folder->mask_bytes : NULL;
        } else if (next.mask && !es_mask_is_playable(at.rows, at.row)) {
            next.mask = folder->all_legal;
        }
        while (queue->length)
            emit(at, seat, next);
    }
}

ES_INLINE void decide(es_folder *folder, const es_rows *rows, const es_group *group, uint64_t lanes,
                      const es_turn *turn, int32_t seats) {
    const size_t parts = (size_t)rows->action_size, action_bytes = folder->action_bytes;
    ES_EACH_LANE (lane, lanes) {
        const place at = place_of(folder, rows, group, lane, seats);
        const int32_t seat = mover(at);
        const size_t index = at.queues + (size_t)seat;
        if (seats > 1 && folder->queues[index].length == folder->n_step) /* The player changed. */
            emit(at, seat, (successor){NULL, current_mask(at), false});
        const size_t entry = entry_of(folder, index, folder->queues[index].length++);
        uint8_t *decision = decision_at(folder, entry), *action = decision + folder->obs_bytes;
        folder->rewards[entry] = 0;
        copy_obs(at, decision);
        if (!rows->action_low)
            es_copy(action, (const uint8_t *)turn->action + lane * action_bytes, action_bytes);
        for (size_t part = 0; rows->action_low && part < parts; part++) {
            int64_t whole = ((const int32_t *)turn->action)[lane * parts + part];
            memcpy(action + part * sizeof whole, &whole, sizeof whole);
        }
        if (seats > 1 && folder->mask_bytes)
            es_copy(folder->masks + index * folder->mask_bytes, current_mask(at),
                    folder->mask_bytes);
    }
}

ES_INLINE void step(es_folder *folder, const es_rows *rows, const es_group *group, uint64_t lanes,
                    const es_turn *turn, int32_t seats) {
    ES_EACH_LANE (lane, lanes) {
        const place at = place_of(folder, rows, group, lane, seats);
        for (size_t seat = 0; seat < (size_t)seats; seat++) {
            int32_t length = folder->queues[at.queues + seat].length;
            if (length)
                folder->rewards[entry_of(folder, at.queues + seat, length - 1)] +=
                    rows->exact_reward ? rows->exact_reward[at.row]
                                       : turn->reward[lane * (size_t)seats + seat];
        }
        const int32_t next = mover(at);
        if (turn->terminated[lane] | turn->truncated[lane])
            close_episode(at, turn->terminated[lane]);
        else if (folder->queues[at.queues + (size_t)next].length == folder->n_step)
            emit(at, next, (successor){NULL, current_mask(at), false});
    }
}

static void decided(void *self, const es_rows *rows, const es_group *group, uint64_t lanes,
                    const es_turn *turn) {
    if (rows->seats == 1)
        decide(self, rows, group, lanes, turn, 1);
    else
        decide(self, rows, group, lanes, turn, rows->seats);
}

static void stepped(void *self, const es_rows *rows, const es_group *group, uint64_t lanes,
                    const es_turn *turn) {
    if (rows->seats == 1)
        step(self, rows, group, lanes, turn, 1);
    else
        step(self, rows, group, lanes, turn, rows->seats);
}

static void cut(void *self, const es_rows *rows, const es_group *group, uint64_t lanes) {
    ES_EACH_LANE (lane, lanes)
        close_episode(place_of(self, rows, group, lane, rows->seats), false);
}

bool es_folder_allocate(es_folder *folder, const int64_t *counts, int32_t buffers,
                        int32_t mask_size) {
    size_t envs = 0, groups = 0;
    for (int32_t buffer = 0; buffer < buffers; buffer++)
        envs += (size_t)counts[buffer];
    const size_t queues = envs * (size_t)folder->seats, n = (size_t)folder->n_step;
    const size_t row_bytes = folder->store->row_bytes;
    folder->mask_bytes = ((size_t)mask_size + 7) / 8;
    folder->staged_limit = (int64_t)(STAGED_BYTES / row_bytes + 1);
    folder->first_env = calloc(envs / ES_BLOCK + (size_t)buffers, sizeof(size_t));
    folder->powers = calloc(n + 1, sizeof(double));
    folder->queues = calloc(queues + 1, sizeof(es_queue));
    folder->decisions = calloc(queues * n + 1, folder->obs_bytes + folder->action_bytes + 1);
    folder->rewards = calloc(queues * n + 1, sizeof(double));
    folder->masks = calloc(folder->seats > 1 ? queues + 1 : 1, folder->mask_bytes + 1);
    folder->all_legal = calloc(folder->mask_bytes + 1, 1);
    folder->staged = calloc((size_t)folder->staged_limit, row_bytes);
    if (!folder->first_env || !folder->powers || !folder->queues || !folder->decisions ||
        !folder->rewards || !folder->masks || !folder->all_legal || !folder->staged)
        return false;
    envs = 0;
    for (int32_t buffer = 0; buffer < buffers; envs += (size_t)counts[buffer++])
        for (size_t first = 0; first < (size_t)counts[buffer]; first += ES_BLOCK)
            folder->first_env[groups++] = envs + first;
    for (size_t power = 0; power <= n; power++)
        folder->powers[power] = pow(folder->gamma, (double)power);
    for (int32_t action = 0; action < mask_size; action++)
        folder->all_legal[action / 8] |= (uint8_t)(1 << action % 8);
    folder->recorder = (es_recorder){folder, decided, stepped, cut, flush};
    return true;
}

void es_folder_free(es_folder *folder) {
    free(folder->first_env);
    free(folder->powers);
    free(folder->queues);
    free(folder->decisions);
    free(folder->rewards);
    free(folder->masks);
    free(folder->all_legal);
    free(folder->staged);
}
