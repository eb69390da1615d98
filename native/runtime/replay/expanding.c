#include "expanding.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "helpers.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define LINE 64
#define PART_BYTES (32 << 10)    /* What a thread takes on at a time. */
#define THREAD_BYTES (256 << 10) /* The least that repays one more thread. */
#define UNCACHED_BYTES (8 << 20) /* Past this, the output would only flush the caches. */
#define LONG_BYTES 1024          /* Of a frame that is fetched while the one before it is copied. */
#define QUEUED 8                 /* Frames that are on their way from memory. */

/* Part p has the p-th share of every expansion, so a row's two views are copied together. */
typedef struct job {
    const es_frames *frames;
    const es_expansion *expansions;
    int32_t count;
    int64_t parts;
    bool has_avx2, uncached;
    _Alignas(LINE) _Atomic int64_t taken, taken_by_helpers;
    _Atomic bool failed;
} job;

typedef struct copy {
    uint8_t *to;
    const uint8_t *from;
    size_t bytes;
} copy;

/* One thread's frames that have been asked for, and are still to be copied. */
typedef struct queue {
    const job *job;
    uint64_t first, stop;
    copy copies[QUEUED];
} queue;

/* Meanwhile it fetches as much from `ahead`, since the hardware's own prefetching stops at the end
 * of each page and is slow to start again. With narrower stores than AVX2's, that gains nothing. */
ES_TARGET_AVX2 static void copy_long(copy frame, const uint8_t *ahead, bool uncached) {
    size_t at = 0;
#if defined(__x86_64__)
    at = -(uintptr_t)frame.to % LINE;
    memcpy(frame.to, frame.from, at);
    for (; at + LINE <= frame.bytes; at += LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        for (size_t half = at; half < at + LINE; half += LINE / 2) {
            const __m256i value = _mm256_loadu_si256((const void *)(frame.from + half));
            if (uncached)
                _mm256_stream_si256((void *)(frame.to + half), value);
            else
                _mm256_store_si256((void *)(frame.to + half), value);
        }
    }
#else
    (void)ahead;
    (void)uncached;
#endif
    memcpy(frame.to + at, frame.from + at, frame.bytes - at);
}

static void copy_oldest(queue *queue) {
    const copy frame = queue->copies[queue->first++ % QUEUED];
    if (frame.bytes >= LONG_BYTES && queue->job->has_avx2)
        copy_long(frame,
                  queue->first < queue->stop ? queue->copies[queue->first % QUEUED].from
                                             : frame.from,
                  queue->job->uncached);
    else
        memcpy(frame.to, frame.from, frame.bytes);
}

/* Asks for all of a short frame, and for a line in each page of a long one. */
static void enqueue(queue *queue, int64_t position, uint8_t *out, size_t bytes) {
    size_t whole = bytes;
    const uint8_t *from = es_frames_locate(queue->job->frames, position, &whole);
    if (whole < bytes) {
        es_frames_read(queue->job->frames, position, out, bytes);
        return;
    }
    for (size_t at = 0; at < bytes; at += bytes < LONG_BYTES ? LINE : 2048)
        __builtin_prefetch(from + at, 0, 2);
    if (queue->stop - queue->first == QUEUED)
        copy_oldest(queue);
    queue->copies[queue->stop++ % QUEUED] = (copy){out, from, bytes};
}

static bool expand_items(queue *queue, const es_expansion *expansion, int64_t first, int64_t stop) {
    const es_column *column = &expansion->column;
    const int64_t frames = column->frames;
    const size_t bytes = column->bytes / (size_t)frames, part = bytes / column->pixels;
    uint8_t *scratch = column->pixels > 1 ? malloc(bytes) : NULL;
    if (column->pixels > 1 && !scratch)
        return false;
    for (int64_t item = first; item < stop; item++) {
        uint8_t *out = expansion->out + (size_t)item * column->bytes;
        if (es_integer_at(expansion->positions, item * frames) < 0) {
            memset(out, 0, column->bytes);
            continue;
        }
        for (int64_t i = 0; i < frames; i++) {
            const int64_t position = es_integer_at(expansion->positions, item * frames + i);
            if (scratch) {
                es_frames_read(queue->job->frames, position, scratch, bytes);
                es_copy_strided(out + (size_t)i * part, (size_t)frames * part, scratch, part, part,
                                column->pixels);
            } else {
                enqueue(queue, position, out + (size_t)i * bytes, bytes);
            }
        }
    }
    free(scratch);
    return true;
}

/* Helpers start from the end. An output's memory is used again, so each core then writes what it
 * has in its own cache. */
static void take_parts(void *shared, bool is_helper) {
    job *job = shared;
    queue queue = {.job = job};
    for (int64_t own = 0; job->taken++ < job->parts; own++) {
        const int64_t part = is_helper ? job->parts - ++job->taken_by_helpers : own;
        for (const es_expansion *each = job->expansions; each < job->expansions + job->count;
             each++)
            if (!expand_items(&queue, each, each->count * part / job->parts,
                              each->count * (part + 1) / job->parts))
                job->failed = true;
    }
    while (queue.first < queue.stop)
        copy_oldest(&queue);
#if defined(__x86_64__)
    _mm_sfence(); /* Streamed stores are not ordered by the atomics. */
#endif
}

static int64_t lowest_position(const es_expansion *expansions, int32_t count) {
    uint64_t lowest = INT64_MAX; /* Unsigned, so that padding counts as the highest. */
    for (const es_expansion *each = expansions; each < expansions + count; each++)
        for (int64_t i = 0; i < each->count * each->column.frames; i++) {
            const uint64_t position = (uint64_t)es_integer_at(each->positions, i);
            lowest = position < lowest ? position : lowest;
        }
    return (int64_t)lowest;
}

es_outcome es_store_expand(const es_store *store, const es_expansion *expansions, int32_t count) {
    int64_t bytes = 0, items = 0;
    for (int32_t i = 0; i < count; i++) {
        bytes += expansions[i].count * (int64_t)expansions[i].column.bytes;
        items = es_most(items, expansions[i].count);
    }
    if (!bytes)
        return ES_DONE;
    job job = {&store->frames,
               expansions,
               count,
               es_least(bytes / PART_BYTES + 1, items),
               .has_avx2 = store->width >= ES_AVX2,
               .uncached = bytes > UNCACHED_BYTES};
    es_share_work(take_parts, &job, bytes / THREAD_BYTES - 1);
    if (job.failed)
        return ES_NO_MEMORY;
    const int64_t lowest = lowest_position(expansions, count);
    return lowest >= es_frames_floor(&store->frames) ? ES_DONE : ES_OUTDATED;
}
