/* The start of a segment: a ring of commands to each worker, and how far each has come.
 *
 * Every command adds one to exactly one bell, its run's or its slot's `answered`. So their sum is
 * a worker's place in its ring, wherever it was killed. */
#ifndef ES_CONTROL_H
#define ES_CONTROL_H

#include <assert.h>
#include <stddef.h>

#include "doorbell.h"

#define ES_LINE 128 /* Two cache lines, since CPUs fetch them in pairs. */

typedef enum es_op { ES_STEP = 1, ES_RESET, ES_CALL } es_op;

typedef struct es_command {
    es_op op;
    uint32_t run; /* Among the slot's own. */
} es_command;

/* Written by a run's worker. A copier has one for each buffer. */
typedef struct es_progress {
    uint32_t completed; /* A bell: the buffer's commands that are done. */
    uint32_t ended;     /* Rows of the ended table that the last one filled. */
    uint32_t rolled;    /* The steps of its finished rollouts. */
    int32_t ticks;      /* Changes in a long call, or a wait for a save. In a slot's first run. */
    uint8_t padding[ES_LINE - 16];
} es_progress;

typedef struct es_slot {
    uint32_t requested; /* A bell: the commands on the ring. Written by the pool's owner. */
    uint8_t padding[ES_LINE - 4];
    uint32_t answered; /* A bell: the calls that are done. Written by the worker, as is `core`. */
    int32_t core;      /* Where it ran lately. */
    uint8_t more_padding[ES_LINE - 8];
} es_slot;

/* For whoever waits for any buffer at all. */
typedef struct es_news {
    int32_t wanted; /* Set by the pool's owner, before its first command. */
    int32_t remote; /* The same, if that is a gateway. */
    uint8_t padding[ES_LINE - 8];
    uint32_t bell; /* If it is wanted, bumped after each es_progress is rung. */
    uint8_t more_padding[ES_LINE - 4];
} es_news;

static_assert(sizeof(es_progress) == ES_LINE && sizeof(es_slot) == 2 * ES_LINE &&
                  sizeof(es_news) == 2 * ES_LINE,
              "no two writers may share a cache line");

/* Where those lie in one process's mapping. */
typedef struct es_control {
    es_progress *runs, *staged;
    es_slot *slots;
    es_news *news;
    uint32_t *rings, ring_size;
} es_control;

/* A ring has at most a command for each buffer, and one call. */
static inline uint32_t es_ring_size(size_t buffers) {
    uint32_t size = ES_LINE / sizeof(uint32_t);
    while (size <= buffers)
        size *= 2;
    return size;
}

static inline size_t es_control_bytes(size_t runs, size_t buffers, size_t slots) {
    return (runs + buffers) * sizeof(es_progress) + sizeof(es_news) +
           slots * (sizeof(es_slot) + es_ring_size(buffers) * sizeof(uint32_t));
}

static inline es_control es_control_at(void *start, size_t runs, size_t buffers, size_t slots) {
    es_control control;
    control.runs = (es_progress *)start;
    control.staged = control.runs + runs;
    control.slots = (es_slot *)(control.staged + buffers);
    control.news = (es_news *)(control.slots + slots);
    control.rings = (uint32_t *)(control.news + 1);
    control.ring_size = es_ring_size(buffers);
    return control;
}

static inline uint32_t *es_ring_entry(const es_control *control, int32_t slot, uint32_t number) {
    return &control->rings[(size_t)slot * control->ring_size + (number & (control->ring_size - 1))];
}

/* Commands count from 1. One is seen once `requested` reaches its number. */
static inline void es_command_write(const es_control *control, int32_t slot, uint32_t number,
                                    es_command command) {
    uint32_t word = command.run << 2 | command.op, *entry = es_ring_entry(control, slot, number);
    /* A steady loop repeats its commands, and a line left alone stays in the worker's cache. */
    if (*entry != word)
        *entry = word;
}

static inline es_command es_command_read(const es_control *control, int32_t slot, uint32_t number) {
    uint32_t word = *es_ring_entry(control, slot, number);
    return (es_command){(es_op)(word & 3), word >> 2};
}

static inline void es_report(const es_control *control, es_progress *progress, uint32_t count) {
    es_bell_ring(&progress->completed, count);
    if (es_hint_read(&control->news->wanted))
        es_bell_bump(&control->news->bell);
}

#endif
