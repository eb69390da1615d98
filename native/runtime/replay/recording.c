#include "recording.h"

#include <math.h>
#include <stdlib.h>

#include "doorbell.h"
#include "masks.h"

#define STAGED_BYTES (128 << 10) /* About the most that goes in under one hold of the lock. */

/* What the rows of a queue bootstrap from. */
typedef struct successor {
    const uint8_t *view; /* NULL: the env's, in the pool's segment. */
    const uint8_t *mask; /* Packed. */
    bool terminal;
    uint8_t last_flags; /* For the queue's last row. */
} successor;

/* What has happened to an env since its frames were last captured. */
typedef enum change { NONE, A_STEP, UNKNOWN } change;

/* `seats` and `frames` are passed apart, so that the compiler makes copies for the simplest cases.
 */
typedef struct place {
    es_recording *recording;
    const es_rows *rows;
    int64_t row;
    size_t queues; /* The env's first. */
    int32_t seats, frames;
} place;

ES_INLINE place place_of(es_recording *recording, const es_rows *rows, const es_group *group,
                         uint64_t lane, int32_t seats, int32_t frames) {
    const size_t env = recording->groups[group->number].first_env + lane;
    return (place){recording, rows, group->row + (int64_t)lane, env * (size_t)seats, seats, frames};
}

/* A put or restore that was refused can leave a player who does not exist. */
ES_INLINE int32_t mover(place at) {
    uint32_t player = at.seats > 1 ? (uint32_t)at.rows->player[at.row] : 0;
    return player < (uint32_t)at.seats ? (int32_t)player : 0;
}

ES_INLINE const uint8_t *current_mask(place at) {
    return at.recording->mask.bytes ? (const uint8_t *)es_mask_row(at.rows, at.row) : NULL;
}

/* The index of the decision that is `age` after a queue's oldest. */
ES_INLINE size_t entry_of(const es_recording *recording, size_t queue, int32_t age) {
    const int32_t turn = recording->queues[queue].oldest + age, n = recording->n_step;
    return queue * (size_t)n + (size_t)(turn < n ? turn : turn - n);
}

ES_INLINE uint8_t *decision_at(const es_recording *recording, size_t entry) {
    return recording->decisions + entry * recording->store->format.next_at;
}

/* ---- The worker's own frames. ---- */

static es_frame *frame_in(const uint8_t *view, int32_t i) {
    return (es_frame *)(intptr_t)es_integer_at(view, i);
}

static void release(es_recording *recording, es_frame *frame) {
    if (frame && !--frame->users) {
        frame->next_spare = recording->retired;
        recording->retired = frame;
    }
}

static es_frame *new_frame(es_recording *recording, int32_t leaf, const uint8_t *data,
                           size_t bytes) {
    es_frame *frame = recording->spare[leaf];
    if (frame) {
        recording->spare[leaf] = frame->next_spare;
    } else if ((frame = malloc(sizeof *frame + bytes))) {
        *frame = (es_frame){.leaf = leaf, .next_made = recording->made};
        recording->made = frame;
    } else {
        recording->error = "the worker has no memory left for the frames that it records";
        return NULL;
    }
    frame->position = -1;
    memcpy(frame->bytes, data, bytes);
    return frame;
}

/* Points a view at one leaf's frames. Each is compared, byte for byte, with those that it is likely
 * to be: its neighbours in the seat's last stack, and the one before it, which pads a new stack. */
ES_INLINE void capture_frames(place at, int32_t leaf, int32_t count, bool moved, uint8_t *view) {
    es_recording *recording = at.recording;
    const es_column *column = &recording->leaves[leaf];
    const size_t bytes = recording->store->format.frame_bytes[column->at / 8];
    const uint8_t *array = at.rows->obs[leaf] + (size_t)at.row * column->bytes;
    const size_t queue = at.queues + (size_t)mover(at);
    es_frame **latest = recording->latest + queue * (size_t)at.frames + column->at / 8;
    view += column->at;
    for (int32_t i = 0; i < count; i++) {
        const uint8_t *data =
            count == 1 ? array : es_frame_of(column, array, i, recording->scratch);
        es_frame *newer = i + 1 < count ? latest[i + 1] : NULL, *found = NULL;
        es_frame *likely[] = {moved ? newer : latest[i], moved ? latest[i] : newer,
                              i ? frame_in(view, i - 1) : NULL, i ? latest[i - 1] : NULL};
        for (int k = 0; k < 4 && !found; k++)
            if (likely[k] && (!k || likely[k] != likely[k - 1]) &&
                !memcmp(likely[k]->bytes, data, bytes))
                found = likely[k];
        if (found || (found = new_frame(recording, leaf, data, bytes)))
            found->users++;
        es_set_integer(view, i, (intptr_t)found);
    }
    for (int32_t i = 0; i < count; i++) {
        release(recording, latest[i]);
        latest[i] = frame_in(view, i);
    }
}

/* The env's observation, without the mask. */
ES_INLINE void capture(place at, change since, uint8_t *view) {
    for (int32_t leaf = 0, leaves = at.recording->leaf_count; leaf < leaves; leaf++) {
        const es_column *column = &at.recording->leaves[leaf];
        if (!at.frames || !column->frames)
            es_copy(view + column->at, at.rows->obs[leaf] + (size_t)at.row * column->bytes,
                    column->bytes);
        else if (since != NONE && column->frames == 1)
            capture_frames(at, leaf, 1, since == A_STEP, view);
        else if (since != NONE)
            capture_frames(at, leaf, column->frames, since == A_STEP, view);
    }
    if (since == NONE)
        es_copy(view, at.recording->latest + at.queues * (size_t)at.frames, 8 * (size_t)at.frames);
}

/* ---- Staged rows -> the store. ---- */

ES_INLINE void log_frames(es_store *store, uint8_t *view, int64_t serial, int64_t reach) {
    for (int32_t i = 0, frames = store->format.frames; i < frames; i++) {
        es_frame *frame = frame_in(view, i);
        if (!es_store_reaches(store, frame->position, reach))
            frame->position = es_store_append(store, frame->bytes, store->format.frame_bytes[i]);
        es_store_hold(store, frame->position, serial);
        es_set_integer(view, i, frame->position);
    }
}

/* Links are set after the commit, so that none can ever lead to a row that was left unfinished. */
static void link_rows(es_recording *recording, int64_t first, int64_t count, int64_t serial) {
    const es_store *store = recording->store;
    const size_t row_bytes = store->format.bytes;
    const uint8_t *flags = recording->staged + (size_t)first * row_bytes + store->format.flags_at;
    const int64_t oldest = store->header->stats.oldest, capacity = store->capacity;
    const int64_t lap = serial - serial % capacity;
    for (int64_t i = first; i < first + count; i++, serial++, flags += row_bytes) {
        int64_t *last_row = &recording->last_row[recording->staged_queues[i]];
        const int64_t before = *last_row;
        *last_row = serial;
        if (*flags & ES_FOLLOWS && before >= oldest && serial - before <= UINT32_MAX)
            store->links[before - lap + (before < lap ? capacity : 0)] =
                (uint32_t)(serial - before);
    }
}

static const char *store_staged(es_recording *recording) {
    es_store *store = recording->store;
    es_outcome outcome;
    while ((outcome = es_store_lock_with_room(store, recording->staged_count)) == ES_SAVING)
        es_hint_bump(recording->recorder.ticks);
    if (outcome)
        return outcome == ES_OUTDATED
                   ? "the replay's rows now have extras; open a new pool, and send them"
                   : "the replay's lock is broken; does the env write outside its rows?";
    const size_t row_bytes = store->format.bytes;
    const double highest = es_store_highest(store);
    const int64_t reach = es_store_reach(store, recording->wanted_reach);
    for (int64_t done = 0, part; done < recording->staged_count; done += part) {
        part = es_store_claim(store, recording->staged_count - done);
        const int64_t serial = store->header->stats.written;
        uint8_t *row = es_store_row(store, serial % store->capacity);
        memcpy(row, recording->staged + (size_t)done * row_bytes, (size_t)part * row_bytes);
        for (int64_t i = 0; store->format.frames && i < part; i++, row += row_bytes) {
            log_frames(store, row, serial + i, reach);
            log_frames(store, row + store->format.next_at, serial + i, reach);
        }
        es_store_commit(store, part, NULL, highest);
        link_rows(recording, done, part, serial);
    }
    es_store_unlock(store, ES_DONE);
    return NULL;
}

/* After an error, nothing more is stored. */
static const char *flush(void *self) {
    es_recording *recording = self;
    if (recording->staged_count && !recording->error)
        recording->error = store_staged(recording);
    recording->staged_count = 0;
    for (es_frame *frame; (frame = recording->retired);) {
        recording->retired = frame->next_spare;
        frame->next_spare = recording->spare[frame->leaf];
        recording->spare[frame->leaf] = frame;
    }
    return recording->error;
}

/* ---- Decisions -> staged rows. ---- */

ES_INLINE void release_view(place at, const uint8_t *view) {
    for (int32_t i = 0; i < at.frames; i++)
        release(at.recording, frame_in(view, i));
}

/* Makes a row of the seat's oldest decision, with the rewards of all those in its queue. */
ES_INLINE void emit(place at, int32_t seat, successor next) {
    es_recording *recording = at.recording;
    const es_row_format format = recording->store->format;
    const size_t index = at.queues + (size_t)seat, entry = entry_of(recording, index, 0);
    es_queue *queue = &recording->queues[index];
    const int32_t length = queue->length;
    double sum = 0;
    for (int32_t age = 0; age < length; age++)
        sum += recording->powers[age] * recording->rewards[entry_of(recording, index, age)];
    const float reward = (float)sum, step_reward = (float)recording->rewards[entry];
    const float discount = next.terminal ? 0 : (float)recording->powers[length];
    const uint8_t *decision = decision_at(recording, entry);
    uint8_t *row = recording->staged + (size_t)recording->staged_count * format.bytes;
    recording->staged_queues[recording->staged_count++] = index;
    queue->oldest = queue->oldest + 1 < recording->n_step ? queue->oldest + 1 : 0;
    queue->length--;

    es_copy(row, decision, format.next_at);
    if (length == 1)
        row[format.flags_at] = decision[format.flags_at] | ES_ONE_STEP | next.last_flags;
    if (next.view)
        es_copy(row + format.next_at, next.view, recording->mask.at);
    else
        capture(at, A_STEP, row + format.next_at);
    if (next.mask)
        es_copy(row + format.next_at + recording->mask.at,
                next.terminal ? recording->all_legal : next.mask, recording->mask.bytes);
    memcpy(row + recording->step_reward.at, &step_reward, 4); /* With n = 1, it is the reward. */
    memcpy(row + recording->reward.at, &reward, 4);
    memcpy(row + recording->discount.at, &discount, 4);
    if (at.seats > 1)
        memcpy(row + recording->player.at, &seat, 4);
    release_view(at, decision);
    if (recording->staged_count == recording->staged_limit)
        flush(recording);
}

/* Empties an env's queues. Unless the episode terminated, the seat to move bootstraps from what
 * it now sees, and each other from its own newest decision, whose outcome stays unknown. */
static void close_episode(place at, uint8_t ending) {
    es_recording *recording = at.recording;
    const bool terminated = ending & ES_TERMINATED;
    for (int32_t seat = 0; seat < at.seats; seat++) {
        const size_t index = at.queues + (size_t)seat;
        es_queue *queue = &recording->queues[index];
        successor next = {NULL, current_mask(at), terminated, ending};
        if (!terminated && at.seats > 1 && seat != at.rows->player[at.row] && queue->length) {
            next.view = decision_at(recording, entry_of(recording, index, --queue->length));
            next.mask = next.mask ? next.view + recording->mask.at : NULL;
            next.last_flags = 0;
        } else if (next.mask && !es_mask_is_playable(at.rows, at.row)) {
            next.mask = recording->all_legal;
        }
        while (queue->length)
            emit(at, seat, next);
        if (next.view)
            release_view(at, next.view);
        queue->next_flags = 0;
        queue->is_captured = false;
    }
}

/* Discrete actions arrive as int32s. */
ES_INLINE void copy_action(const es_recording *recording, const es_rows *rows, const void *actions,
                           uint64_t lane, uint8_t *out) {
    const size_t parts = (size_t)rows->action_size, bytes = recording->action.bytes;
    const int32_t *whole = (const int32_t *)actions + lane * parts;
    if (!rows->action_low)
        es_copy(out, (const uint8_t *)actions + lane * bytes, bytes);
    else if (recording->action.narrow && parts == 1)
        *out = (uint8_t)*whole;
    else
        for (size_t part = 0; part < parts; part++)
            if (recording->action.narrow)
                out[part] = (uint8_t)whole[part];
            else
                es_set_integer(out, (int64_t)part, whole[part]);
}

ES_INLINE void decide(es_recording *recording, const es_rows *rows, const es_group *group,
                      uint64_t lanes, const es_turn *turn, int32_t seats, int32_t frames) {
    const size_t flags_at = recording->store->format.flags_at;
    const size_t extras_bytes = recording->extras.bytes;
    const es_recorded_group *recorded = &recording->groups[group->number];
    const uint64_t went_on = recorded->clock == group->clock ? recorded->went_on : 0;
    ES_EACH_LANE (lane, lanes) {
        const place at = place_of(recording, rows, group, lane, seats, frames);
        const bool starts = group->started[lane] == group->clock || went_on >> lane & 1;
        const int32_t seat = mover(at);
        const size_t index = at.queues + (size_t)seat;
        es_queue *queue = &recording->queues[index];
        for (size_t each = 0; starts && each < (size_t)seats; each++)
            recording->queues[at.queues + each].next_flags = ES_FIRST;
        if (seats > 1 && queue->length == recording->n_step) /* The player changed. */
            emit(at, seat, (successor){.mask = current_mask(at)});
        const size_t entry = entry_of(recording, index, queue->length++);
        uint8_t *decision = decision_at(recording, entry);
        recording->rewards[entry] = 0;
        decision[flags_at] = ES_PLAYED | queue->next_flags;
        queue->next_flags = ES_FOLLOWS;
        capture(at, frames && queue->is_captured ? NONE : UNKNOWN, decision);
        queue->is_captured = false;
        for (int32_t i = 0; i < frames && !recording->error; i++)
            frame_in(decision, i)->users++;
        if (recording->mask.bytes)
            es_copy(decision + recording->mask.at, current_mask(at), recording->mask.bytes);
        copy_action(recording, rows, turn->action, lane, decision + recording->action.at);
        if (extras_bytes) /* They are packed at their width, whatever room the column has. */
            es_copy(decision + recording->extras.at, rows->extras + (size_t)at.row * extras_bytes,
                    extras_bytes);
    }
}

ES_INLINE void step(es_recording *recording, const es_rows *rows, const es_group *group,
                    uint64_t lanes, const es_turn *turn, int32_t seats, int32_t frames) {
    recording->groups[group->number].went_on = group->going_on;
    recording->groups[group->number].clock = group->clock;
    ES_EACH_LANE (lane, lanes) {
        const place at = place_of(recording, rows, group, lane, seats, frames);
        if (frames && lane + 2 < (uint64_t)group->count)
            __builtin_prefetch(recording->latest[(at.queues + 2 * (size_t)seats) * (size_t)frames]);
        for (size_t seat = 0; seat < (size_t)seats; seat++) {
            int32_t length = recording->queues[at.queues + seat].length;
            if (length)
                recording->rewards[entry_of(recording, at.queues + seat, length - 1)] +=
                    rows->exact_reward ? rows->exact_reward[at.row]
                                       : turn->reward[lane * (size_t)seats + seat];
        }
        const int32_t next = mover(at);
        es_queue *queue = &recording->queues[at.queues + (size_t)next];
        if (turn->terminated[lane] | turn->truncated[lane]) {
            close_episode(at, (uint8_t)(turn->terminated[lane] * ES_TERMINATED |
                                        turn->truncated[lane] * ES_TRUNCATED));
        } else if (queue->length == recording->n_step) {
            emit(at, next, (successor){.mask = current_mask(at)});
            queue->is_captured = seats == 1; /* Until its next step, or a cut. */
        }
    }
}

static int32_t frames_of(const es_recording *recording) { return recording->store->format.frames; }

static void decided(void *self, const es_rows *rows, const es_group *group, uint64_t lanes,
                    const es_turn *turn) {
    if (rows->seats == 1 && !frames_of(self))
        decide(self, rows, group, lanes, turn, 1, 0);
    else if (rows->seats == 1 && frames_of(self) == 1)
        decide(self, rows, group, lanes, turn, 1, 1);
    else
        decide(self, rows, group, lanes, turn, rows->seats, frames_of(self));
}

static void stepped(void *self, const es_rows *rows, const es_group *group, uint64_t lanes,
                    const es_turn *turn) {
    if (rows->seats == 1 && !frames_of(self))
        step(self, rows, group, lanes, turn, 1, 0);
    else if (rows->seats == 1 && frames_of(self) == 1)
        step(self, rows, group, lanes, turn, 1, 1);
    else
        step(self, rows, group, lanes, turn, rows->seats, frames_of(self));
}

static void cut(void *self, const es_rows *rows, const es_group *group, uint64_t lanes) {
    ((es_recording *)self)->groups[group->number].went_on &= ~lanes;
    ES_EACH_LANE (lane, lanes)
        close_episode(place_of(self, rows, group, lane, rows->seats, frames_of(self)), 0);
}

bool es_recording_allocate(es_recording *self, const int64_t *counts, int32_t runs,
                           int32_t mask_size) {
    const es_row_format *format = &self->store->format;
    size_t envs = 0, groups = 0, step_bytes = format->bytes, scratch_bytes = 1;
    for (int32_t run = 0; run < runs; run++)
        envs += (size_t)counts[run];
    for (const es_column *leaf = self->leaves; leaf < self->leaves + self->leaf_count; leaf++) {
        step_bytes += leaf->frames ? leaf->bytes / (size_t)leaf->frames : 0;
        scratch_bytes += leaf->pixels > 1 ? leaf->bytes : 0;
    }
    const size_t queues = envs * (size_t)self->seats, n = (size_t)self->n_step;
    self->staged_limit = (int64_t)(STAGED_BYTES / step_bytes + 1);
    self->groups = calloc(envs / ES_BLOCK + (size_t)runs + 1, sizeof(es_recorded_group));
    self->powers = calloc(n + 1, sizeof(double));
    self->queues = calloc(queues + 1, sizeof(es_queue));
    self->decisions = calloc(queues * n + 1, format->next_at);
    self->rewards = calloc(queues * n + 1, sizeof(double));
    self->latest = calloc(queues * (size_t)format->frames + 1, sizeof(es_frame *));
    self->last_row = calloc(queues + 1, sizeof(int64_t));
    self->all_legal = calloc(self->mask.bytes + 1, 1);
    self->scratch = calloc(scratch_bytes, 1);
    self->staged = calloc((size_t)self->staged_limit, format->bytes);
    self->staged_queues = calloc((size_t)self->staged_limit, sizeof(size_t));
    if (!self->groups || !self->powers || !self->queues || !self->decisions || !self->rewards ||
        !self->latest || !self->last_row || !self->all_legal || !self->scratch || !self->staged ||
        !self->staged_queues)
        return false;
    envs = 0;
    for (int32_t run = 0; run < runs; envs += (size_t)counts[run++])
        for (size_t first = 0; first < (size_t)counts[run]; first += ES_BLOCK)
            self->groups[groups++].first_env = envs + first;
    for (size_t power = 0; power <= n; power++)
        self->powers[power] = pow(self->gamma, (double)power);
    for (int32_t action = 0; action < mask_size; action++)
        self->all_legal[action / 8] |= (uint8_t)(1 << action % 8);
    self->recorder = (es_recorder){self, decided, stepped, cut, flush, NULL};
    return true;
}

void es_recording_free(es_recording *self) {
    for (es_frame *frame; (frame = self->made); free(frame))
        self->made = frame->next_made;
    void *arrays[] = {self->groups,  self->powers, self->queues,       self->decisions,
                      self->rewards, self->latest, self->last_row,     self->all_legal,
                      self->scratch, self->staged, self->staged_queues};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        free(arrays[i]);
}
