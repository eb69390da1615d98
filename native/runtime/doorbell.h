/* The per-step signal. A bell is one futex word that holds (count << 1 | someone sleeps).
 *
 * Counts wrap. All atomics of a pool are in doorbell.c. */
#ifndef ES_DOORBELL_H
#define ES_DOORBELL_H

#include <stdbool.h>
#include <stdint.h>

/* What one thread has learned about whether polling pays. Start it zeroed. */
typedef struct es_waiter {
    int64_t slow_yield_at, sleep_only_until;
    bool across_network; /* Set by its owner: each ring comes a round trip after the last answer. */
    bool polls_long;     /* That round trip was short last time. */
} es_waiter;

typedef bool es_condition(const void *subject);

int64_t es_now_ns(void);

/* Yields the core until the condition holds. False after `span_ns`, or at once while polling does
 * not pay; the caller should then sleep. */
bool es_poll(es_condition *holds, const void *subject, int64_t span_ns, es_waiter *waiter);

uint32_t es_bell_count(const uint32_t *bell);
bool es_bell_reached(const uint32_t *bell, uint32_t count);
/* For a bell that one process rings. */
void es_bell_ring(uint32_t *bell, uint32_t count);
/* Adds one to a bell that several ring. */
void es_bell_bump(uint32_t *bell);
/* False after the timeout, or sooner if a signal arrived. */
bool es_bell_wait(uint32_t *bell, uint32_t count, int64_t timeout_ns, es_waiter *waiter);

/* For a word whose stale value costs some speed and nothing else. */
int32_t es_hint_read(const int32_t *hint);
void es_hint_write(int32_t *hint, int32_t value);
/* Adds one to a word that one thread writes. It wraps. */
void es_hint_bump(int32_t *hint);

#endif
