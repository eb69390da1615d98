#define _DEFAULT_SOURCE
#include "store.h"

#include <errno.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "doorbell.h"

#define CHUNK 256        /* Rows in one pass over the tree. */
#define AHEAD_BYTES 2048 /* Small frames fetch the log this far ahead of themselves. */
#define SECOND_NS 1000000000
#define NAP_NS 500000 /* Between a writer's looks at how far a save has come. */

/* Only a crash moves first_id this high. Lower ids may then be the replay's own, from before. */
#define RENUMBERED (INT64_C(1) << 53)

/* A kill falls between two instructions, and the kernel then publishes every store before it. So
 * only the compiler must be kept from moving stores across this. */
static void in_order(void) { atomic_signal_fence(memory_order_seq_cst); }

/* ---- Setting up. ---- */

static size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

_Static_assert((sizeof(es_store_header) + 63) / 64 == 516,
               "clients of other releases map the segment, and find its frames by this size");

/* Lays the store out in `memory`, which may be NULL, and returns where the frames start. Nothing
 * that comes before the rows depends on their size. */
static size_t place(es_store *store, uint8_t *memory) {
    const size_t capacity = (size_t)store->capacity, tree = whole_lines(sizeof(es_store_header));
    es_frames *frames = &store->frames;
    for (frames->mask = 0; frames->mask < frames->most_chunks;)
        frames->mask = 2 * frames->mask + 1;
    const size_t links = tree + es_tree_place(&store->tree, store->capacity, NULL);
    const size_t chunks = links + whole_lines(capacity * sizeof *store->links);
    const size_t rows = chunks + whole_lines((size_t)(frames->mask + 1) * sizeof(es_chunk));
    frames->offset = (int64_t)(rows + whole_lines(capacity * store->format.bytes));
    if (memory) {
        store->header = (es_store_header *)memory;
        es_tree_place(&store->tree, store->capacity, memory + tree);
        store->links = (uint32_t *)(memory + links);
        store->rows = memory + rows;
        frames->state = &store->header->frames;
        frames->chunks = (es_chunk *)(memory + chunks);
        frames->bytes = memory + frames->offset;
    }
    return (size_t)frames->offset;
}

size_t es_store_bytes(es_store *store) {
    return place(store, NULL) + (size_t)(store->frames.least_chunks << store->frames.shift);
}

/* The mapping runs past the segment's end, over all that the frame log may grow into. */
bool es_store_open(es_store *store, int descriptor, bool writable) {
    es_frames *frames = &store->frames;
    const size_t size = place(store, NULL) + (size_t)(frames->most_chunks << frames->shift);
    const int access = PROT_READ | (writable ? PROT_WRITE : 0);
    void *memory = mmap(NULL, size, access, MAP_SHARED | MAP_POPULATE, descriptor, 0);
    if (memory == MAP_FAILED)
        return false;
    place(store, memory);
    store->mapped_bytes = size;
    frames->descriptor = descriptor;
    int64_t most_bytes = 0;
    for (int32_t i = 0; i < store->format.frames; i++)
        most_bytes += 2 * (int64_t)store->format.frame_bytes[i];
    const int64_t room = (frames->least_chunks / 2 - 1) * (INT64_C(1) << frames->shift);
    store->most_row_bytes = most_bytes;
    store->claim_limit = most_bytes ? es_most(room / most_bytes, 1) : store->capacity;
    return true;
}

void es_store_close(es_store *store) {
    munmap(store->header, store->mapped_bytes);
    close(store->frames.descriptor);
    free(store->seen);
}

void es_store_begin(es_store *store, const es_stats *stats) {
    es_store_header *header = store->header;
    memset(&header->stats, 0, (size_t)(store->rows - (uint8_t *)&header->stats));
    header->stats = *stats;
    es_frames_restart(&store->frames, 0);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&header->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

/* Works out all that follows from the priorities of the rows that count. */
static void rebuild(es_store *store) {
    es_stats *stats = &store->header->stats;
    double *priorities = store->tree.sum[0];
    for (int64_t serial = stats->written; serial < stats->oldest + store->capacity; serial++)
        priorities[serial % store->capacity] = 0;
    int64_t size = 0;
    for (int64_t slot = 0; slot < store->capacity; slot++)
        size += priorities[slot] > 0;
    stats->size = size;
    es_tree_refresh_range(&store->tree, 0, store->capacity);
}

void es_store_finish(es_store *store) {
    rebuild(store);
    in_order();
    store->header->row_bytes = (int64_t)store->format.bytes;
}

/* ---- The lock. ---- */

void es_store_end_add(es_store *store) {
    es_store_header *header = store->header;
    if (header->adding) {
        es_receipt *receipt = &header->receipts[header->adding - 1];
        receipt->stored = header->stats.written - header->adding_from;
        receipt->stop = header->stats.written;
        in_order();
        header->adding = 0;
    }
}

/* A waiter that is killed just as it is woken can take the wake-up with it, so the others sleep
 * in slices. A repair may itself be cut short, and is then done again. */
static bool acquire(es_store *store) {
    const int64_t slice_ns = SECOND_NS / 20;
    pthread_mutex_t *mutex = &store->header->lock;
    int result = pthread_mutex_trylock(mutex);
    for (int64_t waited = 0; result == EBUSY || result == ETIMEDOUT; waited += slice_ns) {
        if (store->timeout_ns && waited >= store->timeout_ns)
            return false;
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + slice_ns) / SECOND_NS;
        until.tv_nsec = (until.tv_nsec + slice_ns) % SECOND_NS;
        result = pthread_mutex_timedlock(mutex, &until);
    }
    if (result == EOWNERDEAD) {
        rebuild(store);
        es_store_end_add(store);
        store->header->stats.repairs++;
        result = pthread_mutex_consistent(mutex);
    }
    return result == 0;
}

es_outcome es_store_lock(es_store *store) {
    if (!acquire(store))
        return ES_LOCKED;
    const int64_t row_bytes = store->header->row_bytes; /* Zero: this process is restoring it. */
    if (row_bytes && row_bytes != (int64_t)store->format.bytes)
        return es_store_unlock(store, ES_OUTDATED);
    return ES_DONE;
}

es_outcome es_store_unlock(es_store *store, es_outcome outcome) {
    pthread_mutex_unlock(&store->header->lock);
    return outcome;
}

/* ---- Keeping rows for a save. ---- */

void es_store_keep(es_store *store, int64_t serial, int64_t span_ns) {
    es_store_header *header = store->header;
    /* Both pair with the acquires in must_wait: rows are copied before they are overwritten. */
    __atomic_store_n(&header->kept_from, serial, __ATOMIC_RELEASE);
    __atomic_store_n(&header->kept_until_ns, span_ns ? es_now_ns() + span_ns : 0, __ATOMIC_RELEASE);
}

/* Whether `count` new rows could take this row's slot, or the frames of it or a later one. */
static bool may_drop(const es_store *store, int64_t count, int64_t serial) {
    const es_frames *frames = &store->frames;
    if (count > store->claim_limit ||
        store->header->stats.written + count - store->capacity > serial)
        return true;
    int64_t lacking = frames->state->head + count * store->most_row_bytes - es_frames_end(frames);
    for (int64_t n = frames->state->first; lacking > 0; n++, lacking -= INT64_C(1) << frames->shift)
        if (frames->chunks[n & frames->mask].needed_until > serial)
            return true;
    return false;
}

static bool must_wait(const es_store *store, int64_t count) {
    const int64_t until_ns = __atomic_load_n(&store->header->kept_until_ns, __ATOMIC_ACQUIRE);
    const int64_t serial = __atomic_load_n(&store->header->kept_from, __ATOMIC_ACQUIRE);
    return until_ns && may_drop(store, count, serial) && es_now_ns() < until_ns;
}

es_outcome es_store_lock_with_room(es_store *store, int64_t count) {
    const es_outcome outcome = es_store_lock(store);
    if (outcome || !must_wait(store, count))
        return outcome;
    es_store_unlock(store, ES_DONE);
    nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    return ES_SAVING;
}

/* ---- Writing. ---- */

/* Drops the rows before this one. */
static void evict(es_store *store, int64_t stop) {
    es_stats *stats = &store->header->stats;
    int64_t serial = stats->oldest;
    stats->oldest = stop;
    stats->evicted += stop - serial;
    in_order();
    for (int64_t part; serial < stop; serial += part) {
        const int64_t slot = serial % store->capacity;
        double *priorities = store->tree.sum[0] + slot;
        part = es_least(stop - serial, store->capacity - slot);
        for (int64_t i = 0; i < part; i++) {
            stats->size -= priorities[i] > 0;
            priorities[i] = 0;
        }
        es_tree_refresh_range(&store->tree, slot, part);
    }
}

es_outcome es_store_reformat(es_store *store) {
    if (!acquire(store))
        return ES_LOCKED;
    es_store_header *header = store->header;
    if (header->row_bytes != (int64_t)store->format.bytes) {
        header->row_bytes = -1; /* It fits no one, should this be cut short. */
        in_order();
        evict(store, header->stats.written);
        es_frames_restart(&store->frames, es_frames_end(&store->frames));
        in_order();
        header->row_bytes = (int64_t)store->format.bytes;
    }
    return es_store_unlock(store, ES_DONE);
}

es_outcome es_store_seal(es_store *store) {
    if (!acquire(store))
        return ES_LOCKED;
    store->header->closed = 1;
    return es_store_unlock(store, ES_DONE);
}

static double priority_of(const es_store *store, double error) {
    double priority = pow(fmin(fabs(error) + store->epsilon, store->max_error), store->alpha);
    return fmin(fmax(priority, ES_LEAST_PRIORITY), ES_MOST_PRIORITY);
}

bool es_all_finite(const void *errors, int64_t count) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++)
        finite &= isfinite(es_double_at(errors, i)) != 0;
    return finite;
}

double es_store_highest(const es_store *store) {
    const double highest = store->header->stats.size ? es_tree_highest(&store->tree)
                                                     : pow(fmin(1, store->max_error), store->alpha);
    return fmax(highest, ES_LEAST_PRIORITY);
}

/* The claimed slots keep their priorities until the commit replaces them. */
int64_t es_store_claim(es_store *store, int64_t count) {
    es_stats *stats = &store->header->stats;
    const int64_t slot = stats->written % store->capacity;
    count = es_least(es_least(count, store->claim_limit), store->capacity - slot);
    stats->oldest = es_most(stats->oldest, stats->written + count - store->capacity);
    in_order();
    return count;
}

int64_t es_store_append(es_store *store, const uint8_t *frame, size_t bytes) {
    es_store_header *header = store->header;
    const es_frames *frames = &store->frames;
    const int64_t position = header->frames.head;
    while (position + (int64_t)bytes > es_frames_end(frames)) {
        /* A writer that was killed may have held it for rows that never came. */
        const int64_t needed_until =
            es_least(frames->chunks[header->frames.first & frames->mask].needed_until,
                     header->stats.written);
        if (needed_until > header->stats.oldest) {
            if (es_frames_grow(frames, __atomic_load_n(&header->allowance, __ATOMIC_RELAXED)))
                continue;
            evict(store, needed_until);
        }
        es_frames_recycle(frames);
    }
    for (size_t at = 0, unused = 0; at < bytes && bytes < AHEAD_BYTES; at += 64)
        __builtin_prefetch(es_frames_locate(frames, position + (int64_t)at + AHEAD_BYTES, &unused),
                           1);
    es_frames_write(frames, position, frame, bytes);
    in_order();
    header->frames.head = position + (int64_t)bytes;
    return position;
}

void es_store_commit(es_store *store, int64_t count, const void *errors, double otherwise) {
    es_stats *stats = &store->header->stats;
    const int64_t slot = stats->written % store->capacity;
    double *priorities = store->tree.sum[0] + slot;
    int64_t vacant = 0;
    for (int64_t i = 0; i < count; i++) {
        vacant += es_integer_at(priorities, i) == 0;
        priorities[i] = errors ? priority_of(store, es_double_at(errors, i)) : otherwise;
    }
    memset(store->links + slot, 0, (size_t)count * sizeof *store->links);
    stats->size += vacant;
    es_tree_refresh_range(&store->tree, slot, count);
    in_order();
    stats->written += count;
    in_order();
}

es_outcome es_store_update(es_store *store, const void *ids, const void *errors, int64_t count,
                           int64_t *dropped) {
    if (!es_all_finite(errors, count))
        return ES_NOT_FINITE;
    const es_outcome outcome = es_store_lock(store);
    if (outcome)
        return outcome;
    if (store->header->closed)
        return es_store_unlock(store, ES_CLOSED);
    es_stats *stats = &store->header->stats;
    const int64_t from = stats->first_id < RENUMBERED ? stats->first_id : 0;
    for (int64_t i = 0; i < count; i++) {
        const int64_t id = es_integer_at(ids, i);
        if (id < from || id >= stats->first_id + stats->written)
            return es_store_unlock(store, ES_UNKNOWN_ID);
    }
    double *priorities = store->tree.sum[0];
    int64_t applied = 0;
    for (int64_t first = 0; first < count; first += CHUNK) {
        int64_t slots[CHUNK];
        int32_t kept = 0;
        for (int64_t i = first; i < es_least(first + CHUNK, count); i++) {
            const int64_t serial = es_integer_at(ids, i) - stats->first_id;
            const int64_t slot = serial % store->capacity;
            if (serial >= stats->oldest && priorities[slot] > 0) {
                priorities[slot] = priority_of(store, es_double_at(errors, i));
                slots[kept++] = slot;
            }
        }
        es_tree_refresh_each(&store->tree, slots, kept);
        applied += kept;
    }
    *dropped = count - applied;
    stats->updated += applied;
    stats->dropped += *dropped;
    return es_store_unlock(store, ES_DONE);
}

es_outcome es_store_stats(es_store *store, es_stats *stats, double *total) {
    if (!acquire(store))
        return ES_LOCKED;
    *stats = store->header->stats;
    *total = es_tree_total(&store->tree);
    return es_store_unlock(store, ES_DONE);
}
