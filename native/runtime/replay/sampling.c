#include "sampling.h"

#include <math.h>
#include <stdlib.h>

#include "envserver.h"
#include "expanding.h"

#define CHUNK 256  /* Rows in one pass over the tree. */
#define REDRAWS 16 /* For each draw, before a sample of sequences goes through all the rows. */

/* What was drawn. Slots lie in the draw's `ids` until the end. */
typedef struct picks {
    const uint8_t **steps; /* NULL is padding. */
    const uint8_t **later;
    uint8_t **targets; /* For each output: its data, or room for its frames' positions. */
    es_expansion *expansions;
    int32_t expansion_count;
} picks;

static int64_t steps_of(const es_draw *draw) { return draw->count * es_most(draw->length, 1); }

static int64_t items_of(const es_draw *draw, const es_output *output) {
    return output->later ? draw->count : steps_of(draw);
}

/* ---- Drawing. ---- */

/* The slot of the same episode's next step, or -1. It is newer, so it is still stored. */
static int64_t next_of(const es_store *store, int64_t slot) {
    const int64_t next = slot + store->links[slot];
    return next == slot ? -1 : next < store->capacity ? next : next - store->capacity;
}

static const uint8_t *view_after(const es_store *store, int64_t slot) {
    const int64_t next = next_of(store, slot);
    return next < 0 ? es_store_row(store, slot) + store->format.next_at : es_store_row(store, next);
}

/* A sequence needs the view after each step: from the next step's row, or from the step's own. */
static bool is_step(const es_store *store, int64_t slot) {
    return store->links[slot] || es_store_row(store, slot)[store->format.flags_at] & ES_ONE_STEP;
}

static void draw_rows(const es_store *store, es_rng *rng, int64_t *slots, int64_t count) {
    const double slice = es_tree_total(&store->tree) / (double)count;
    for (int64_t first = 0; first < count; first += CHUNK) {
        const int32_t part = (int32_t)es_least(CHUNK, count - first);
        double points[CHUNK];
        for (int32_t i = 0; i < part; i++)
            points[i] = ((double)(first + i) + es_uniform(rng, 0, 1)) * slice;
        es_tree_find(&store->tree, points, slots + first, part);
    }
}

/* The same draw as if only steps had a priority, in time that grows with the capacity. */
static bool draw_steps_by_scan(const es_store *store, es_rng *rng, int64_t *slots, int64_t count) {
    const double *priorities = store->tree.sum[0];
    double total = 0, passed = 0;
    int64_t last = -1, slot = -1;
    for (int64_t each = 0; each < store->capacity; each++)
        if (priorities[each] > 0 && is_step(store, each)) {
            total += priorities[each];
            last = each;
        }
    for (int64_t i = 0; i < count && last >= 0; i++) {
        const double point = ((double)i + es_uniform(rng, 0, 1)) * (total / (double)count);
        while (passed <= point && slot < last)
            if (priorities[++slot] > 0 && is_step(store, slot))
                passed += priorities[slot];
        slots[i] = slot;
    }
    return last >= 0;
}

/* Only a row from a pool is a step, or makes one of an older row. So a learner that waits for its
 * first sequence looks at each row once, and not at all of them each time that it asks. */
static bool may_have_steps(es_store *store) {
    const es_stats *stats = &store->header->stats;
    int64_t serial = es_most(store->stepless_until, stats->oldest);
    while (serial < stats->written &&
           !(es_store_row(store, serial % store->capacity)[store->format.flags_at] & ES_PLAYED))
        serial++;
    return serial < stats->written;
}

/* Draws again in place of rows that are no steps. False if the store has none. */
static bool keep_to_steps(es_store *store, es_rng *rng, int64_t *slots, int64_t count) {
    int64_t redraws = REDRAWS * count;
    for (int64_t i = 0; i < count; i++)
        while (!is_step(store, slots[i])) {
            if (!redraws--) {
                const bool found =
                    may_have_steps(store) && draw_steps_by_scan(store, rng, slots, count);
                store->stepless_until =
                    found ? store->stepless_until : store->header->stats.written;
                return found;
            }
            draw_rows(store, rng, slots + i, 1);
        }
    return true;
}

/* Step by step for many sequences at once, so that their cache misses overlap. */
static void follow_episodes(const es_store *store, const es_draw *draw, const picks *picked) {
    for (int64_t first = 0; first < draw->count; first += CHUNK) {
        const int64_t count = es_least(CHUNK, draw->count - first);
        int64_t slots[CHUNK];
        memcpy(slots, draw->ids + first, (size_t)count * sizeof *slots);
        for (int64_t step = 0; step < draw->length; step++)
            for (int64_t i = 0; i < count; i++) {
                const uint8_t *row = NULL;
                if (slots[i] >= 0 && is_step(store, slots[i])) {
                    row = es_store_row(store, slots[i]);
                    picked->later[first + i] = view_after(store, slots[i]);
                    slots[i] = next_of(store, slots[i]);
                }
                picked->steps[(first + i) * draw->length + step] = row;
            }
    }
}

/* Moves each slot on by up to so many steps of its episode, and leaves in `steps` those that it
 * could not take. They move in turn, so that their cache misses overlap. */
static void advance(const es_store *store, int64_t *slots, uint32_t *steps, int32_t count) {
    int32_t moving[CHUNK];
    for (int32_t i = 0; i < count; i++)
        moving[i] = i;
    for (int32_t kept; count; count = kept) {
        kept = 0;
        for (int32_t each = 0; each < count; each++) {
            const int32_t i = moving[each];
            const int64_t next = steps[i] ? next_of(store, slots[i]) : -1;
            if (next >= 0) {
                slots[i] = next;
                steps[i]--;
                moving[kept++] = i;
            }
        }
    }
}

/* For each row, one of the views after its own, each as likely. */
static void pick_futures(const es_store *store, es_rng *rng, const es_draw *draw,
                         const picks *picked) {
    for (int64_t first = 0; first < draw->count; first += CHUNK) {
        const int32_t count = (int32_t)es_least(CHUNK, draw->count - first);
        int64_t slots[CHUNK];
        uint32_t steps[CHUNK];
        for (int32_t i = 0; i < count; i++) {
            slots[i] = draw->ids[first + i];
            steps[i] = ES_FUTURE_STEPS - 1;
        }
        advance(store, slots, steps, count);
        for (int32_t i = 0; i < count; i++) {
            slots[i] = draw->ids[first + i];
            steps[i] = es_below(rng, ES_FUTURE_STEPS - steps[i]);
        }
        advance(store, slots, steps, count);
        for (int32_t i = 0; i < count; i++)
            picked->later[first + i] = view_after(store, slots[i]);
    }
}

/* ---- Copying. ---- */

ES_INLINE void gather_bytes(const uint8_t *const *rows, int64_t count, size_t at, size_t bytes,
                            int padding, uint8_t *out) {
    for (int64_t i = 0; i < count; i++, out += bytes)
        if (rows[i])
            es_copy(out, rows[i] + at, bytes);
        else
            memset(out, padding, bytes);
}

static size_t gathered_bytes(const es_column *column) {
    return column->frames ? (size_t)column->frames * sizeof(int64_t) : column->bytes;
}

static void gather_column(const es_column *column, const uint8_t *const *rows, int64_t count,
                          uint8_t *out) {
    const size_t at = column->at, bytes = gathered_bytes(column);
    const int padding = column->frames ? 0xff : 0;
    if (column->narrow) {
        const int64_t parts = (int64_t)bytes / 8;
        for (int64_t i = 0; i < count; i++)
            for (int64_t part = 0; part < parts; part++)
                es_set_integer(out, i * parts + part, rows[i] ? rows[i][at + (size_t)part] : 0);
    } else if (bytes == 4) {
        gather_bytes(rows, count, at, 4, padding, out);
    } else {
        gather_bytes(rows, count, at, bytes, padding, out);
    }
}

static void gather(const es_store *store, const es_draw *draw, const picks *picked, bool later) {
    const uint8_t **rows = later ? picked->later : picked->steps;
    const int64_t total = later ? draw->count : steps_of(draw);
    for (int64_t first = 0; first < total; first += CHUNK) {
        const int64_t count = es_least(CHUNK, total - first);
        for (int64_t i = first; !later && i < first + count; i++)
            if (rows[i]) {
                __builtin_prefetch(rows[i]);
                __builtin_prefetch(rows[i] + store->format.bytes - 1);
            }
        for (int32_t i = 0; i < draw->output_count; i++) {
            const es_column *column = &draw->outputs[i].column;
            if (draw->outputs[i].later == later)
                gather_column(column, rows + first, count,
                              picked->targets[i] + (size_t)first * gathered_bytes(column));
        }
    }
}

/* ---- A whole sample. ---- */

static void weigh(const es_store *store, const es_draw *draw, int64_t batch) {
    const double *priorities = store->tree.sum[0];
    const double beta = fmin(store->beta + store->beta_increment * (double)batch, 1);
    double lowest = ES_MOST_PRIORITY;
    for (int64_t i = 0; i < draw->count; i++)
        lowest = priorities[draw->ids[i]] < lowest ? priorities[draw->ids[i]] : lowest;
    for (int64_t i = 0; i < draw->count; i++)
        draw->weights[i] = (float)pow(priorities[draw->ids[i]] / lowest, -beta);
}

static es_outcome draw_under_lock(es_store *store, const es_draw *draw, const picks *picked,
                                  bool again) {
    es_stats *stats = &store->header->stats;
    int64_t *slots = draw->ids;
    if (stats->size < draw->min_size || !stats->size)
        return ES_TOO_FEW;
    const int64_t batch = es_most(stats->batches - again, 0);
    es_rng rng = es_seeded(es_hash(store->seed) + (uint64_t)batch);
    draw_rows(store, &rng, slots, draw->count);
    if (draw->length) {
        if (!keep_to_steps(store, &rng, slots, draw->count))
            return ES_TOO_FEW;
        follow_episodes(store, draw, picked);
    }
    for (int64_t i = 0; !draw->length && i < draw->count; i++)
        picked->steps[i] = es_store_row(store, slots[i]);
    if (draw->future && !draw->length)
        pick_futures(store, &rng, draw, picked);
    gather(store, draw, picked, false);
    gather(store, draw, picked, true);
    weigh(store, draw, batch);
    const int64_t cursor = stats->written % store->capacity;
    const int64_t lap = stats->first_id + stats->written - cursor; /* Slot 0's id, on this lap. */
    for (int64_t i = 0; i < draw->count; i++)
        slots[i] += slots[i] < cursor ? lap : lap - store->capacity;
    if (!again) {
        stats->batches++;
        stats->sampled += draw->count;
    }
    return ES_DONE;
}

static es_outcome expand(const es_store *store, const picks *picked) {
    return es_store_expand(store, picked->expansions, picked->expansion_count);
}

/* If writers overtake the copying of the frames, it all happens once more, with them held off. */
static es_outcome draw_and_expand(es_store *store, const es_draw *draw, const picks *picked) {
    es_outcome outcome = es_store_lock(store);
    if (!outcome)
        outcome = es_store_unlock(store, draw_under_lock(store, draw, picked, draw->again));
    if (outcome || (outcome = expand(store, picked)) != ES_OUTDATED)
        return outcome;
    if ((outcome = es_store_lock(store)))
        return outcome;
    outcome = draw_under_lock(store, draw, picked, true);
    return es_store_unlock(store, outcome ? outcome : expand(store, picked));
}

es_outcome es_store_draw(es_store *store, const es_draw *draw) {
    size_t words = (size_t)(steps_of(draw) + draw->count);
    for (int32_t i = 0; !draw->positions && i < draw->output_count; i++)
        words += (size_t)(items_of(draw, &draw->outputs[i]) * draw->outputs[i].column.frames);
    const uint8_t **memory = malloc(words * sizeof(int64_t));
    if (!memory)
        return ES_NO_MEMORY;
    uint8_t *targets[draw->output_count];
    es_expansion expansions[draw->output_count];
    picks picked = {memory, memory + steps_of(draw), targets, expansions, 0};
    uint8_t *spare = (uint8_t *)(picked.later + draw->count);
    for (int32_t i = 0; i < draw->output_count; i++) {
        const es_output *output = &draw->outputs[i];
        targets[i] = output->data;
        if (output->column.frames && !draw->positions) {
            const int64_t count = items_of(draw, output);
            expansions[picked.expansion_count++] =
                (es_expansion){output->column, spare, count, output->data};
            targets[i] = spare;
            spare += (size_t)count * gathered_bytes(&output->column);
        }
    }
    const es_outcome outcome = draw_and_expand(store, draw, &picked);
    free(memory);
    return outcome;
}
