#include "saving.h"

#include <math.h>

/* The i-th of a row's frames, counting through both views. */
static int64_t position_of(const es_row_format *format, const uint8_t *row, int32_t i) {
    return i < format->frames ? es_integer_at(row, i)
                              : es_integer_at(row + format->next_at, i - format->frames);
}

static int64_t bytes_of(const es_row_format *format, int32_t i) {
    return (int64_t)format->frame_bytes[i < format->frames ? i : i - format->frames];
}

static void measure_frames(const es_row_format *format, const uint8_t *row, es_row_block *block) {
    int64_t low = INT64_MAX, high = 0;
    for (int64_t serial = block->first; serial < block->stop; serial++, row += format->bytes)
        for (int32_t i = 0; i < 2 * format->frames; i++) {
            low = es_least(low, position_of(format, row, i));
            high = es_most(high, position_of(format, row, i) + bytes_of(format, i));
        }
    block->low = es_least(low, high);
    block->high = high;
}

es_outcome es_store_export(es_store *store, es_row_block *block, int64_t count, uint8_t *states,
                           uint8_t *rows) {
    const es_outcome outcome = es_store_lock(store);
    if (outcome)
        return outcome;
    const es_stats *stats = &store->header->stats;
    const size_t row_bytes = store->format.bytes;
    block->stop = es_least(block->stop, stats->written);
    block->first = es_most(es_most(block->first, block->stop - count), stats->oldest);
    block->first = es_least(block->first, block->stop);
    block->floor = es_frames_floor(&store->frames);
    count = block->stop - block->first;
    for (int64_t done = 0, part; done < count; done += part) {
        const int64_t slot = (block->first + done) % store->capacity;
        part = es_least(count - done, store->capacity - slot);
        memcpy(states + 8 * done, store->tree.sum[0] + slot, 8 * (size_t)part);
        memcpy(states + 8 * count + 4 * done, store->links + slot, 4 * (size_t)part);
        if (rows)
            memcpy(rows + (size_t)done * row_bytes, es_store_row(store, slot),
                   (size_t)part * row_bytes);
    }
    es_store_unlock(store, ES_DONE);
    if (rows)
        measure_frames(&store->format, rows, block);
    return ES_DONE;
}

es_outcome es_store_export_receipts(es_store *store, es_receipt *receipts) {
    const es_outcome outcome = es_store_lock(store);
    if (outcome)
        return outcome;
    memcpy(receipts, store->header->receipts, sizeof store->header->receipts);
    return es_store_unlock(store, ES_DONE);
}

es_outcome es_store_restore_log(es_store *store, int64_t floor, int64_t head) {
    const es_frames *frames = &store->frames;
    if (floor < 0 || floor > head || head > INT64_MAX / 2)
        return ES_UNSOUND;
    es_frames_restart(frames, floor);
    while (es_frames_end(frames) < head)
        if (!es_frames_grow(frames, store->header->allowance))
            return ES_NO_MEMORY;
    frames->state->head = head;
    return ES_DONE;
}

static bool restore_row(es_store *store, int64_t serial, const uint8_t *row) {
    const es_row_format *format = &store->format;
    memcpy(es_store_row(store, serial % store->capacity), row, format->bytes);
    for (int32_t i = 0; i < 2 * format->frames; i++) {
        const int64_t position = position_of(format, row, i);
        if (position < es_frames_floor(&store->frames) ||
            position > store->header->frames.head - bytes_of(format, i))
            return false;
        es_store_hold(store, position, serial);
    }
    return true;
}

/* A link to a row that came after the save is cut, since another row will get that number. */
es_outcome es_store_restore(es_store *store, int64_t first, int64_t count, const uint8_t *states,
                            const uint8_t *rows) {
    const es_stats *stats = &store->header->stats;
    if (first < stats->oldest || first > stats->written - count)
        return ES_UNSOUND;
    for (int64_t i = 0; i < count; i++) {
        const int64_t serial = first + i, slot = serial % store->capacity;
        const double priority = es_double_at(states, i);
        uint32_t link;
        memcpy(&link, states + 8 * count + 4 * i, sizeof link);
        if (priority != 0 && !(priority >= ES_LEAST_PRIORITY && priority <= ES_MOST_PRIORITY))
            return ES_UNSOUND;
        if (rows && !restore_row(store, serial, rows + (size_t)i * store->format.bytes))
            return ES_UNSOUND;
        store->tree.sum[0][slot] = fabs(priority);
        store->links[slot] = serial + link < stats->written ? link : 0;
    }
    return ES_DONE;
}
