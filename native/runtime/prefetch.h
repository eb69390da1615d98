/* Asks for the memory that a group's step will touch, while the group before it steps. */
#ifndef ES_PREFETCH_H
#define ES_PREFETCH_H

#include "runner.h"

#define UNCACHED_ENVS 8192       /* A longer run does not stay in the core's own caches. */
#define PREFETCHED_ROW_BYTES 128 /* Wider observations are often rewritten only in part. */

ES_INLINE void prefetch_for_writing(const void *line) {
#if defined(__x86_64__)
    /* Every x86-64 CPU in use runs this, but compilers emit it only if told. */
    __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

ES_INLINE void prefetch_bytes(const void *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64)
        prefetch_for_writing((const char *)start + at);
}

/* In a long run, a group's own memory must come from afar too. The one after says where its is. */
ES_INLINE void fetch_state(const es_runner *runner, const es_run *run, const es_group *group) {
    const size_t count = (size_t)group->count, state_size = runner->driver.state_size;
    if (group + 1 < run->groups + run->group_count) {
        prefetch_for_writing(&group[1].row);
        prefetch_for_writing(&group[1].over);
        prefetch_for_writing(&group[1].returns);
    }
    prefetch_bytes(group->state, state_size <= PREFETCHED_ROW_BYTES ? count * state_size : 0);
    prefetch_bytes(group->returns, count * sizeof(double));
    for (size_t lane = 0; lane < count; lane += 16) /* Only to be read, if they stay the same. */
        __builtin_prefetch(runner->rows.reward + (group->row + (int64_t)lane) * runner->rows.seats);
}

/* The trainer's core holds the lines that a group will write; ask for them a group ahead. */
ES_INLINE void claim_lines(const es_rows *rows, const es_run *run, const es_group *group) {
    size_t bytes = rows->obs_bytes[0], entry = (size_t)run->row + run->ended;
    if (rows->player)
        prefetch_bytes(rows->player + group->row, (size_t)group->count * sizeof(int32_t));
    if (rows->mask_bits && rows->mask_words == 1)
        prefetch_bytes(rows->mask_bits + group->row, (size_t)group->count * sizeof(uint64_t));
    if (rows->mask && rows->mask_size <= PREFETCHED_ROW_BYTES)
        prefetch_bytes(rows->mask + group->row * rows->mask_size,
                       (size_t)(group->count * rows->mask_size));
    if (bytes > PREFETCHED_ROW_BYTES)
        return;
    prefetch_bytes(rows->obs[0] + (size_t)group->row * bytes, (size_t)group->count * bytes);
    if (group->shown_terminated)
        prefetch_for_writing(rows->terminated + group->row);
    if (run->ended && rows->finals) {
        prefetch_for_writing(rows->final[0].to + (entry + 8) * bytes);
        prefetch_for_writing(rows->ended_returns + entry + 16);
        prefetch_for_writing(rows->ended_lengths + entry + 16);
    }
}

#endif
