/* The per-step signal: a command ring that the pool's owner writes and every worker follows.
 *
 * Commands are numbered from 1 by tickets, which wrap. A bell is one futex word that holds
 * (ticket << 1 | someone sleeps). All atomics of a pool are in doorbell.c. */
#ifndef ES_DOORBELL_H
#define ES_DOORBELL_H

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>

#define ES_RING 64 /* Commands outstanding: one per buffer and one order, at most. */
#define ES_MAX_BUFFERS 16
#define ES_LINE 128 /* Two cache lines, since CPUs fetch them in pairs. */

typedef enum es_op { ES_STEP = 1, ES_RESET, ES_ORDER } es_op;

typedef struct es_command {
    es_op op;
    uint64_t argument; /* A buffer, or the id of an order. */
} es_command;

/* Written by one worker. */
typedef struct es_slot {
    uint32_t completed;             /* A bell. */
    uint32_t ended[ES_MAX_BUFFERS]; /* Rows of the ended table that its last command filled. */
    int32_t core;                   /* Where it ran lately. */
    uint8_t padding[ES_LINE - 8 - 4 * ES_MAX_BUFFERS];
} es_slot;

/* Written by the pool's owner. The slots follow it in the segment. */
typedef struct es_control {
    uint32_t requested; /* A bell. */
    uint8_t padding[ES_LINE - 4];
    uint64_t commands[ES_RING];
} es_control;

static_assert(sizeof(es_slot) == ES_LINE, "workers must share no cache line");
static_assert(sizeof(es_control) == 640, "layout.py has this size");

static inline es_slot *es_slot_at(es_control *control, int slot) {
    return (es_slot *)(control + 1) + slot;
}

/* What one thread has learned about whether polling pays. Start it zeroed. */
typedef struct es_waiter {
    int64_t slow_yield_at, sleep_only_until;
} es_waiter;

int64_t es_now_ns(void);

uint32_t es_bell_ticket(const uint32_t *bell);
bool es_bell_reached(const uint32_t *bell, uint32_t ticket);
void es_bell_ring(uint32_t *bell, uint32_t ticket);
/* False after the timeout, or sooner if a signal arrived. */
bool es_bell_wait(uint32_t *bell, uint32_t ticket, int64_t timeout_ns, es_waiter *waiter);

int32_t es_slot_core(const es_slot *slot);
void es_slot_set_core(es_slot *slot, int32_t core);

/* A written command is seen once `requested` rings with its ticket or a later one. */
void es_command_write(es_control *control, uint32_t ticket, es_command command);
es_command es_command_read(const es_control *control, uint32_t ticket);

#endif
