#include "adding.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "doorbell.h"
#include "envserver.h"

#define SEEN_BITS 17
#define CACHED_BYTES (16 << 10) /* So many bytes of rows are filled column by column. */
#define PATIENCE_NS 200000000   /* With a save. Then the caller can tell its client to ask again. */

/* It only says where to look, since a frame is shared only if all its bytes are equal. */
static uint64_t hash(const uint8_t *frame, size_t bytes) {
    uint64_t lanes[4] = {bytes, 1, 2, 3};
    for (size_t at = 0; at < bytes; at += sizeof lanes) {
        uint64_t words[4] = {0};
        if (bytes - at >= sizeof words)
            memcpy(words, frame + at, sizeof words);
        else
            memcpy(words, frame + at, bytes - at);
        for (int i = 0; i < 4; i++) {
            const uint64_t mixed = (lanes[i] ^ words[i]) * UINT64_C(0x9e3779b97f4a7c15);
            lanes[i] = mixed << 31 | mixed >> 33;
        }
    }
    return es_hash(lanes[0] + es_hash(lanes[1] + es_hash(lanes[2] + es_hash(lanes[3]))));
}

static int64_t find_or_append(es_store *store, const uint8_t *frame, size_t bytes, int64_t reach) {
    int64_t *seen = &store->seen[hash(frame, bytes) >> (64 - SEEN_BITS)];
    const int64_t position = *seen - 1;
    if (!es_store_reaches(store, position, reach) ||
        position + (int64_t)bytes > store->header->frames.head ||
        !es_frames_equal(&store->frames, position, frame, bytes))
        *seen = es_store_append(store, frame, bytes) + 1;
    return *seen - 1;
}

/* One small column of `count` rows, from row `first` of its input on. */
static void fill_column(const es_store *store, const es_input *input, int64_t first, int64_t count,
                        uint8_t *rows) {
    const es_column *column = &input->column;
    const size_t row_bytes = store->format.bytes, stride = input->stride;
    const uint8_t *from = input->data + (size_t)first * stride;
    uint8_t *to = rows + column->at;
    if (!column->narrow)
        es_copy_strided(to, row_bytes, from, stride, column->bytes, (size_t)count);
    for (size_t part = 0; column->narrow && part < column->bytes / 8; part++) /* Little-endian. */
        es_copy_strided(to + part, row_bytes, from + 8 * part, stride, 1, (size_t)count);
}

/* The frames of row `index` of the addition. If each add is one step of several envs, a frame is in
 * use for several adds, so the reach grows with the add. */
static void log_frames(es_store *store, const es_addition *addition, int64_t index, int64_t serial,
                       uint8_t *scratch) {
    const int64_t reach = es_store_reach(store, addition->count * store->most_row_bytes);
    uint8_t *row = es_store_row(store, serial % store->capacity);
    for (int32_t each = 0; each < addition->input_count; each++) {
        const es_input *input = &addition->inputs[each];
        const es_column *column = &input->column;
        const uint8_t *array = input->data + (size_t)index * input->stride;
        for (int32_t i = 0; i < column->frames; i++) {
            const int64_t position = find_or_append(store, es_frame_of(column, array, i, scratch),
                                                    column->bytes / (size_t)column->frames, reach);
            es_store_hold(store, position, serial);
            es_set_integer(row + column->at, i, position);
        }
    }
}

/* Returns how many of its rows are stored already. A new sender replaces the one longest idle. */
static int64_t begin_add(es_store_header *header, int64_t sender, int64_t token) {
    es_receipt *receipts = header->receipts;
    int32_t index = 0;
    for (int32_t i = 1; i < ES_RECEIPTS && receipts[index].sender != sender; i++)
        if (receipts[i].sender == sender || receipts[i].stop < receipts[index].stop)
            index = i;
    es_receipt *receipt = &receipts[index];
    if (receipt->sender == sender && receipt->token > token)
        return INT64_MAX; /* It was held up on its way, and its sender has moved on. */
    if (receipt->sender != sender || receipt->token != token) {
        receipt->sender = 0;
        atomic_signal_fence(memory_order_seq_cst);
        receipt->stored = 0;
        receipt->token = token;
        atomic_signal_fence(memory_order_seq_cst);
        receipt->sender = sender;
    }
    header->adding_from = header->stats.written - receipt->stored;
    atomic_signal_fence(memory_order_seq_cst);
    header->adding = index + 1;
    return receipt->stored;
}

static es_outcome add_under_lock(es_store *store, const es_addition *addition, uint8_t *scratch) {
    es_store_header *header = store->header;
    if (header->closed)
        return ES_CLOSED;
    if (store->format.frames && !store->seen && !(store->seen = calloc(1 << SEEN_BITS, 8)))
        return ES_NO_MEMORY;
    const double highest = es_store_highest(store);
    const int64_t cached = (int64_t)(CACHED_BYTES / store->format.bytes + 1);
    const uint8_t *errors = addition->errors;
    int64_t done = addition->sender ? begin_add(header, addition->sender, addition->token) : 0;
    for (int64_t part; done < addition->count; done += part) {
        part = es_store_claim(store, es_least(addition->count - done, cached));
        const int64_t serial = header->stats.written;
        uint8_t *rows = es_store_row(store, serial % store->capacity);
        memset(rows, 0, (size_t)part * store->format.bytes);
        for (int32_t i = 0; i < addition->input_count; i++)
            if (!addition->inputs[i].column.frames)
                fill_column(store, &addition->inputs[i], done, part, rows);
        for (int64_t i = 0; store->format.frames && i < part; i++)
            log_frames(store, addition, done + i, serial + i, scratch);
        es_store_commit(store, part, errors ? errors + 8 * done : NULL, highest);
    }
    es_store_end_add(store);
    return ES_DONE;
}

static es_outcome lock_patiently(es_store *store, int64_t count) {
    es_outcome outcome = es_store_lock_with_room(store, count);
    const int64_t until_ns = outcome == ES_SAVING ? es_now_ns() + PATIENCE_NS : 0;
    while (outcome == ES_SAVING && es_now_ns() < until_ns)
        outcome = es_store_lock_with_room(store, count);
    return outcome;
}

es_outcome es_store_add(es_store *store, const es_addition *addition) {
    if (addition->errors && !es_all_finite(addition->errors, addition->count))
        return ES_NOT_FINITE;
    size_t scratch_bytes = 1;
    for (int32_t i = 0; i < addition->input_count; i++) {
        const es_column *column = &addition->inputs[i].column;
        if (column->pixels > 1 && column->bytes > scratch_bytes)
            scratch_bytes = column->bytes;
    }
    uint8_t *scratch = malloc(scratch_bytes);
    es_outcome outcome = scratch ? lock_patiently(store, addition->count) : ES_NO_MEMORY;
    if (!outcome)
        outcome = es_store_unlock(store, add_under_lock(store, addition, scratch));
    free(scratch);
    return outcome;
}
