#define _POSIX_C_SOURCE 200809L
#include "store.h"

#include <assert.h>
#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "envserver.h"

#define CHUNK 256 /* Rows in one pass over the tree. */
#define SECOND_NS 1000000000

/* Only a crash moves first_id this high. Lower ids may then be the replay's own, from before. */
#define RENUMBERED (INT64_C(1) << 53)

/* Within these, no sum overflows and no row's priority reads as empty. */
#define LEAST_PRIORITY 1e-150
#define MOST_PRIORITY 1e150

typedef struct es_store_header {
    es_tally tally;
    int64_t claimed; /* Serial numbers from tally.written up to this one are being written. */
    int64_t ready;
    pthread_mutex_t lock;
} es_store_header;

static_assert(sizeof(es_store_header) <= ES_STORE_HEADER_BYTES, "the header outgrew its room");

/* A kill falls between two instructions, and the kernel then publishes every store before it. So
 * only the compiler must be kept from moving stores across this. */
static void in_order(void) { atomic_signal_fence(memory_order_seq_cst); }

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static double double_at(const void *array, int64_t i) {
    double value;
    memcpy(&value, (const char *)array + i * 8, sizeof value);
    return value;
}

static int64_t integer_at(const void *array, int64_t i) {
    int64_t value;
    memcpy(&value, (const char *)array + i * 8, sizeof value);
    return value;
}

static uint8_t *row_at(const es_store *store, int64_t slot) {
    return store->rows + (size_t)slot * store->row_bytes;
}

/* ---- Setting up, and recovering. ---- */

size_t es_store_overhead(int64_t capacity) {
    es_tree tree;
    return ES_STORE_HEADER_BYTES + es_tree_place(&tree, capacity, NULL);
}

void es_store_place(es_store *store, void *memory) {
    uint8_t *tree = (uint8_t *)memory + ES_STORE_HEADER_BYTES;
    store->header = memory;
    store->rows = tree + es_tree_place(&store->tree, store->capacity, tree);
}

static void rebuild(es_store *store) {
    int64_t size = 0;
    for (int64_t slot = 0; slot < store->capacity; slot++)
        size += store->tree.sum[0][slot] > 0;
    store->header->tally.size = size;
    es_tree_refresh_range(&store->tree, 0, store->capacity);
}

bool es_store_is_ready(const es_store *store) { return store->header->ready; }

void es_store_begin(es_store *store, const es_tally *tally) {
    memset(store->header, 0, es_store_overhead(store->capacity));
    store->header->tally = *tally;
    store->header->claimed = tally->written;
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&store->header->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

es_outcome es_store_restore(es_store *store, int64_t serial, const uint8_t *records,
                            int64_t count) {
    for (int64_t i = 0; i < count; i++, records += 8 + store->row_bytes) {
        int64_t slot = (serial + i) % store->capacity;
        double priority = double_at(records, 0);
        if (priority != 0 && !(priority >= LEAST_PRIORITY && priority <= MOST_PRIORITY))
            return ES_NOT_FINITE;
        store->tree.sum[0][slot] = fabs(priority);
        memcpy(row_at(store, slot), records + 8, store->row_bytes);
    }
    return ES_DONE;
}

void es_store_finish(es_store *store) {
    rebuild(store);
    in_order();
    store->header->ready = 1;
}

/* It may itself be cut short, and is then done again. The next rows fill the voided slots. */
static void repair(es_store *store) {
    es_store_header *header = store->header;
    for (int64_t serial = header->tally.written; serial < header->claimed; serial++)
        store->tree.sum[0][serial % store->capacity] = 0;
    rebuild(store);
    header->tally.repairs++;
    header->claimed = header->tally.written;
}

/* A waiter that is killed just as it is woken can take the wake-up with it, so the others sleep
 * in slices. */
static bool lock(es_store *store) {
    const int64_t slice_ns = SECOND_NS / 20;
    pthread_mutex_t *mutex = &store->header->lock;
    int result = pthread_mutex_trylock(mutex);
    for (int64_t waited = 0; result == EBUSY || result == ETIMEDOUT; waited += slice_ns) {
        if (store->patience_ns && waited >= store->patience_ns)
            return false;
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + slice_ns) / SECOND_NS;
        until.tv_nsec = (until.tv_nsec + slice_ns) % SECOND_NS;
        result = pthread_mutex_timedlock(mutex, &until);
    }
    if (result == EOWNERDEAD) {
        repair(store);
        result = pthread_mutex_consistent(mutex);
    }
    return result == 0;
}

static es_outcome unlock(es_store *store, es_outcome outcome) {
    pthread_mutex_unlock(&store->header->lock);
    return outcome;
}

/* ---- Writing. ---- */

static double priority_of(const es_store *store, double error) {
    double priority = pow(fmin(fabs(error) + store->epsilon, store->max_error), store->alpha);
    return fmin(fmax(priority, LEAST_PRIORITY), MOST_PRIORITY);
}

static bool all_finite(const void *errors, int64_t count) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++)
        finite &= isfinite(double_at(errors, i)) != 0;
    return finite;
}

es_outcome es_store_add(es_store *store, const uint8_t *rows, int64_t count, const void *errors) {
    if (errors && !all_finite(errors, count))
        return ES_NOT_FINITE;
    if (!lock(store))
        return ES_LOCKED;
    es_store_header *header = store->header;
    es_tally *tally = &header->tally;
    const double highest =
        tally->size ? es_tree_highest(&store->tree) : pow(fmin(1, store->max_error), store->alpha);
    const double fresh = fmax(highest, LEAST_PRIORITY);
    for (int64_t done = 0, part; done < count; done += part) {
        const int64_t slot = tally->written % store->capacity;
        double *priorities = store->tree.sum[0] + slot;
        part = least(count - done, store->capacity - slot);
        header->claimed = tally->written + part;
        in_order();
        memcpy(row_at(store, slot), rows + (size_t)done * store->row_bytes,
               (size_t)part * store->row_bytes);
        int64_t vacant = 0;
        for (int64_t i = 0; i < part; i++) {
            vacant += integer_at(priorities, i) == 0;
            priorities[i] = errors ? priority_of(store, double_at(errors, done + i)) : fresh;
        }
        tally->size += vacant;
        es_tree_refresh_range(&store->tree, slot, part);
        in_order();
        tally->written = header->claimed;
    }
    return unlock(store, ES_DONE);
}

es_outcome es_store_update(es_store *store, const void *ids, const void *errors, int64_t count,
                           int64_t *dropped) {
    if (!all_finite(errors, count))
        return ES_NOT_FINITE;
    if (!lock(store))
        return ES_LOCKED;
    es_tally *tally = &store->header->tally;
    const int64_t from = tally->first_id < RENUMBERED ? tally->first_id : 0;
    for (int64_t i = 0; i < count; i++)
        if (integer_at(ids, i) < from || integer_at(ids, i) >= tally->first_id + tally->written)
            return unlock(store, ES_UNKNOWN_ID);
    const int64_t oldest = tally->written - least(tally->written, store->capacity);
    double *priorities = store->tree.sum[0];
    int64_t applied = 0;
    for (int64_t first = 0; first < count; first += CHUNK) {
        int64_t slots[CHUNK];
        int32_t kept = 0;
        for (int64_t i = first; i < least(first + CHUNK, count); i++) {
            int64_t serial = integer_at(ids, i) - tally->first_id, slot = serial % store->capacity;
            if (serial >= oldest && priorities[slot] > 0) {
                priorities[slot] = priority_of(store, double_at(errors, i));
                slots[kept++] = slot;
            }
        }
        es_tree_refresh_each(&store->tree, slots, kept);
        applied += kept;
    }
    *dropped = count - applied;
    tally->updated += applied;
    tally->dropped += *dropped;
    return unlock(store, ES_DONE);
}

/* ---- Reading. ---- */

static void gather(const es_store *store, const es_sample *sample, int64_t first, int32_t count) {
    const int64_t *slots = sample->ids + first;
    size_t offset = 0;
    for (int32_t column = 0; column < sample->column_count; column++) {
        const size_t width = sample->widths[column];
        uint8_t *out = sample->columns[column] + (size_t)first * width;
        for (int32_t i = 0; i < count; i++)
            es_copy(out + (size_t)i * width, row_at(store, slots[i]) + offset, width);
        offset += width;
    }
}

es_outcome es_store_sample(es_store *store, int64_t min_size, const es_sample *sample) {
    if (!lock(store))
        return ES_LOCKED;
    es_tally *tally = &store->header->tally;
    if (tally->size < min_size || !tally->size)
        return unlock(store, ES_TOO_FEW);
    const es_tree *tree = &store->tree;
    const double slice = es_tree_total(tree) / (double)sample->count;
    double lowest = MOST_PRIORITY;
    const double beta = fmin(store->beta + store->beta_increment * (double)tally->batches, 1);
    const int64_t cursor = tally->written % store->capacity;
    const int64_t lap = tally->first_id + tally->written - cursor; /* Slot 0's id, on this lap. */
    es_rng rng = es_seeded(es_hash(store->seed) + (uint64_t)tally->batches);
    for (int64_t first = 0; first < sample->count; first += CHUNK) {
        const int32_t count = (int32_t)least(CHUNK, sample->count - first);
        int64_t *slots = sample->ids + first;
        double points[CHUNK];
        for (int32_t i = 0; i < count; i++)
            points[i] = ((double)(first + i) + es_uniform(&rng, 0, 1)) * slice;
        es_tree_find(tree, points, slots, count);
        for (int32_t i = 0; i < count; i++)
            lowest = fmin(lowest, tree->sum[0][slots[i]]);
    }
    for (int64_t first = 0; first < sample->count; first += CHUNK) {
        const int32_t count = (int32_t)least(CHUNK, sample->count - first);
        int64_t *slots = sample->ids + first;
        for (int32_t i = 0; i < count; i++) {
            __builtin_prefetch(row_at(store, slots[i]));
            __builtin_prefetch(row_at(store, slots[i] + 1) - 1);
            sample->weights[first + i] = (float)pow(tree->sum[0][slots[i]] / lowest, -beta);
        }
        gather(store, sample, first, count);
        for (int32_t i = 0; i < count; i++)
            slots[i] += slots[i] < cursor ? lap : lap - store->capacity;
    }
    tally->batches++;
    tally->sampled += sample->count;
    return unlock(store, ES_DONE);
}

es_outcome es_store_tally(es_store *store, es_tally *tally, double *total) {
    if (!lock(store))
        return ES_LOCKED;
    *tally = store->header->tally;
    *total = es_tree_total(&store->tree);
    return unlock(store, ES_DONE);
}

es_outcome es_store_export(es_store *store, int64_t serial, uint8_t *records, int64_t count) {
    if (!lock(store))
        return ES_LOCKED;
    int64_t slot = serial % store->capacity;
    for (int64_t i = 0; i < count; i++, records += 8 + store->row_bytes) {
        memcpy(records, store->tree.sum[0] + slot, 8);
        memcpy(records + 8, row_at(store, slot), store->row_bytes);
        slot = slot + 1 < store->capacity ? slot + 1 : 0;
    }
    return unlock(store, ES_DONE);
}
