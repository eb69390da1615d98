#define _GNU_SOURCE
#include "expanding.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define LINE 64
#define PART_BYTES (64 << 10)     /* What a thread takes on at a time. */
#define THREAD_BYTES (768 << 10)  /* The least that repays one more thread. */
#define UNCACHED_BYTES (8 << 20)  /* Past this, the output would only flush the caches. */
#define LEAST_STREAMED_BYTES 1024 /* Of a frame. */
#define MOST_THREADS 4

/* Part p has the p-th share of every expansion, so a row's two views are copied together. */
typedef struct job {
    const es_frames *frames;
    const es_expansion *expansions;
    int32_t count;
    int64_t parts;
    bool uncached;
    _Atomic int64_t taken, done;
    _Atomic int32_t
        users; /* The last one frees it, since a helper may start after the work ends. */
    _Atomic bool failed;
} job;

/* Writes past the caches, and meanwhile fetches as much from `ahead`. With narrower stores than
 * AVX2's, that gains nothing. */
ES_TARGET_AVX2 static void stream(uint8_t *to, const uint8_t *from, const uint8_t *ahead,
                                  size_t bytes) {
    size_t at = 0;
#if defined(__x86_64__)
    at = -(uintptr_t)to % LINE;
    memcpy(to, from, at);
    for (; at + LINE <= bytes; at += LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        for (size_t half = at; half < at + LINE; half += LINE / 2)
            _mm256_stream_si256((void *)(to + half),
                                _mm256_loadu_si256((const void *)(from + half)));
    }
#else
    (void)ahead;
#endif
    memcpy(to + at, from + at, bytes - at);
}

/* The hardware's own prefetching stops at the end of each page, and is slow to start again. */
static void copy_frame(const job *job, int64_t position, int64_t next, uint8_t *out, size_t bytes) {
    size_t whole = bytes, unused = bytes;
    const uint8_t *from = es_frames_locate(job->frames, position, &whole);
    const uint8_t *ahead = es_frames_locate(job->frames, es_most(next, 0), &unused);
    if (whole < bytes) {
        es_frames_read(job->frames, position, out, bytes);
    } else if (job->uncached && bytes >= LEAST_STREAMED_BYTES) {
        stream(out, from, ahead, bytes);
    } else {
        for (size_t at = 0; at < bytes; at += 2048) {
            __builtin_prefetch(ahead + at);
            __builtin_prefetch(ahead + at + LINE);
        }
        memcpy(out, from, bytes);
    }
}

static bool expand_items(const job *job, const es_expansion *expansion, int64_t first,
                         int64_t stop) {
    const es_column *column = &expansion->column;
    const int64_t frames = column->frames, last = expansion->count * frames - 1;
    const size_t bytes = column->bytes / (size_t)frames, part = bytes / column->pixels;
    const int64_t lead = bytes < LEAST_STREAMED_BYTES ? 8 : 1; /* In frames. */
    uint8_t *scratch = column->pixels > 1 ? malloc(bytes) : NULL;
    if (column->pixels > 1 && !scratch)
        return false;
    for (int64_t item = first; item < stop; item++) {
        uint8_t *out = expansion->out + (size_t)item * column->bytes;
        if (es_integer_at(expansion->positions, item * frames) < 0) {
            memset(out, 0, column->bytes);
            continue;
        }
        for (int64_t i = 0, at = item * frames; i < frames; i++, at++) {
            const int64_t position = es_integer_at(expansion->positions, at);
            if (scratch) {
                es_frames_read(job->frames, position, scratch, bytes);
                es_copy_strided(out + (size_t)i * part, (size_t)frames * part, scratch, part, part,
                                column->pixels);
            } else {
                const int64_t next = es_integer_at(expansion->positions, es_least(at + lead, last));
                copy_frame(job, position, next, out + (size_t)i * bytes, bytes);
            }
        }
    }
    free(scratch);
    return true;
}

static void take_parts(job *job) {
    int64_t finished = 0;
    for (int64_t part; (part = atomic_fetch_add(&job->taken, 1)) < job->parts; finished++)
        for (const es_expansion *each = job->expansions; each < job->expansions + job->count;
             each++)
            if (!expand_items(job, each, each->count * part / job->parts,
                              each->count * (part + 1) / job->parts))
                job->failed = true;
#if defined(__x86_64__)
    _mm_sfence(); /* Streamed stores are not ordered by the atomics. */
#endif
    atomic_fetch_add(&job->done, finished); /* Pairs with the wait in es_store_expand. */
}

static void leave(job *job) {
    if (atomic_fetch_sub(&job->users, 1) == 1)
        free(job);
}

static void *help(void *job) {
    take_parts(job);
    leave(job);
    return NULL;
}

static void start_helpers(job *job, int64_t threads) {
    cpu_set_t cores;
    if (threads < 2 || sched_getaffinity(0, sizeof cores, &cores))
        return;
    for (threads = es_least(es_least(threads, CPU_COUNT(&cores)), MOST_THREADS); --threads;) {
        pthread_t thread;
        job->users++;
        if (pthread_create(&thread, NULL, help, job))
            job->users--;
        else
            pthread_detach(thread);
    }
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
    int64_t bytes = 0;
    for (int32_t i = 0; i < count; i++)
        bytes += expansions[i].count * (int64_t)expansions[i].column.bytes;
    if (!bytes)
        return ES_DONE;
    job *job = malloc(sizeof *job);
    if (!job)
        return ES_NO_MEMORY;
    const int64_t parts = bytes / PART_BYTES + 1;
    const bool uncached = bytes > UNCACHED_BYTES && store->width >= ES_AVX2;
    *job = (struct job){&store->frames, expansions, count, parts, uncached, .users = 1};
    start_helpers(job, bytes / THREAD_BYTES);
    take_parts(job);
    while (job->done < parts)
        sched_yield();
    const bool failed = job->failed;
    leave(job);
    if (failed)
        return ES_NO_MEMORY;
    const int64_t lowest = lowest_position(expansions, count);
    return lowest >= es_frames_floor(&store->frames) ? ES_DONE : ES_OUTDATED;
}
