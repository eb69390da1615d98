#define _GNU_SOURCE
#include "doorbell.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* The lost-wake-up test defines this, to widen each window in which a race could hide. */
#ifndef ES_RACE_WINDOW
#define ES_RACE_WINDOW()
#endif

#define SLEEPER 1u
#define POLL_NS 50000
#define LONG_POLL_NS 250000
#define SLOW_YIELD_NS 1000000
#define SLOW_PAIR_NS 10000000
#define SLEEP_ONLY_NS 100000000

int64_t es_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Pairs with the release in es_bell_ring: what the ringer wrote precedes the count. */
static uint32_t listen(const uint32_t *bell) { return __atomic_load_n(bell, __ATOMIC_ACQUIRE); }

static bool covers(uint32_t word, uint32_t count) {
    return (int32_t)((word & ~SLEEPER) - (count << 1)) >= 0;
}

uint32_t es_bell_count(const uint32_t *bell) { return listen(bell) >> 1; }

bool es_bell_reached(const uint32_t *bell, uint32_t count) { return covers(listen(bell), count); }

static void wake_sleepers(uint32_t *bell, uint32_t word) {
    if (word & SLEEPER)
        syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void es_bell_ring(uint32_t *bell, uint32_t count) {
    ES_RACE_WINDOW();
    /* One exchange both publishes and learns of sleepers, so none can slip in between. */
    uint32_t before = __atomic_exchange_n(bell, count << 1, __ATOMIC_RELEASE);
    ES_RACE_WINDOW();
    wake_sleepers(bell, before);
}

void es_bell_bump(uint32_t *bell) {
    uint32_t before = __atomic_load_n(bell, __ATOMIC_RELAXED);
    /* Pairs with the acquire in `listen`, as a ring does. */
    while (!__atomic_compare_exchange_n(bell, &before, (before | SLEEPER) + 1, true,
                                        __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
    wake_sleepers(bell, before);
}

/* Yielding is far quicker than sleeping, until a process that never yields shares the core: then
 * each yield gives away a whole time slice. Two slow yields close together switch it off a while.
 */
static inline bool poll(es_condition *holds, const void *subject, int64_t start, int64_t span_ns,
                        es_waiter *waiter) {
    for (int64_t now = start; now - start < span_ns && now >= waiter->sleep_only_until;) {
        int64_t before = now;
        sched_yield();
        now = es_now_ns();
        if (now - before > SLOW_YIELD_NS) {
            if (before - waiter->slow_yield_at < SLOW_PAIR_NS)
                waiter->sleep_only_until = now + SLEEP_ONLY_NS;
            waiter->slow_yield_at = now;
        }
        if (holds(subject))
            return true;
    }
    return false;
}

bool es_poll(es_condition *holds, const void *subject, int64_t span_ns, es_waiter *waiter) {
    return holds(subject) || poll(holds, subject, es_now_ns(), span_ns, waiter);
}

typedef struct awaited {
    const uint32_t *bell;
    uint32_t count;
} awaited;

static bool has_rung(const void *subject) {
    const awaited *ring = subject;
    return es_bell_reached(ring->bell, ring->count);
}

static bool poll_then_sleep(uint32_t *bell, uint32_t count, int64_t start, int64_t timeout_ns,
                            es_waiter *waiter) {
    const int64_t span_ns = waiter->polls_long ? LONG_POLL_NS : POLL_NS;
    if (timeout_ns > 0 && poll(has_rung, &(awaited){bell, count}, start, span_ns, waiter))
        return true;
    for (;;) {
        uint32_t word = listen(bell);
        if (covers(word, count))
            return true;
        int64_t left = start + timeout_ns - es_now_ns();
        if (left <= 0)
            return false;
        ES_RACE_WINDOW();
        /* Relaxed: the bit carries no data, and the kernel compares the word again. */
        if (!__atomic_compare_exchange_n(bell, &word, word | SLEEPER, false, __ATOMIC_RELAXED,
                                         __ATOMIC_RELAXED))
            continue;
        ES_RACE_WINDOW();
        struct timespec timeout = {left / 1000000000, left % 1000000000};
        if (syscall(SYS_futex, bell, FUTEX_WAIT, word | SLEEPER, &timeout, NULL, 0) &&
            errno == EINTR)
            return es_bell_reached(bell, count);
    }
}

bool es_bell_wait(uint32_t *bell, uint32_t count, int64_t timeout_ns, es_waiter *waiter) {
    if (es_bell_reached(bell, count))
        return true;
    const int64_t start = es_now_ns();
    const bool reached = poll_then_sleep(bell, count, start, timeout_ns, waiter);
    /* No round trip fits in the short poll, so each of a near trainer's steps would need a wake. */
    waiter->polls_long = waiter->across_network && es_now_ns() - start < LONG_POLL_NS;
    return reached;
}

int32_t es_hint_read(const int32_t *hint) { return __atomic_load_n(hint, __ATOMIC_RELAXED); }

void es_hint_write(int32_t *hint, int32_t value) {
    __atomic_store_n(hint, value, __ATOMIC_RELAXED);
}

void es_hint_bump(int32_t *hint) {
    es_hint_write(hint, (int32_t)((uint32_t)es_hint_read(hint) + 1));
}
