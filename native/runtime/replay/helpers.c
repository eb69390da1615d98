#define _GNU_SOURCE
#include "helpers.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "doorbell.h"
#include "row.h"

#define MOST_HELPERS 3
#define HOUR_NS INT64_C(3600000000000)
#define OPEN 1u   /* Helpers may join the job. */
#define INSIDE 2u /* One of them is in it, or is looking. */

static struct helpers {
    _Atomic bool in_use; /* The caller that sets it may write the fields down to `job`. */
    int32_t count;
    pthread_t threads[MOST_HELPERS];
    cpu_set_t cores; /* Where they may run. */
    es_work *work;
    void *job;
    _Atomic uint32_t door;
    uint32_t bell; /* Rung once for each job. */
} helpers;

/* A forked child has none of its parent's threads. */
static void forget_helpers(void) { memset(&helpers, 0, sizeof helpers); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

static void *help(void *unused) {
    for (es_waiter waiter = {0};;) {
        const uint32_t rung = es_bell_count(&helpers.bell);
        /* These pair with the opening and the wait in es_share_work. */
        if (atomic_fetch_add(&helpers.door, INSIDE) & OPEN)
            helpers.work(helpers.job, true);
        atomic_fetch_sub(&helpers.door, INSIDE);
        es_bell_wait(&helpers.bell, rung + 1, HOUR_NS, &waiter);
    }
    return unused;
}

/* It blocks all signals, which are for the program's own threads. */
static bool start_helper(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool started = !pthread_create(&helpers.threads[helpers.count], NULL, help, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    helpers.count += started;
    return started;
}

/* They get the caller's cores but the one that it is on, where the scheduler would often wake them.
 * False if there is no other. */
static bool place_helpers(int64_t wanted) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores))
        return false;
    CPU_CLR((size_t)sched_getcpu(), &cores);
    wanted = es_least(es_least(wanted, MOST_HELPERS), CPU_COUNT(&cores));
    if (!wanted)
        return false;
    int32_t placed = CPU_EQUAL(&cores, &helpers.cores) ? helpers.count : 0;
    while (helpers.count < wanted && start_helper())
        continue;
    for (helpers.cores = cores; placed < helpers.count; placed++)
        pthread_setaffinity_np(helpers.threads[placed], sizeof cores, &cores);
    return true;
}

void es_share_work(es_work *work, void *job, int64_t wanted_helpers) {
    if (wanted_helpers < 1 || atomic_exchange(&helpers.in_use, true)) {
        work(job, false);
        return;
    }
    if (place_helpers(wanted_helpers)) {
        helpers.work = work;
        helpers.job = job;
        atomic_fetch_or(&helpers.door, OPEN);
        es_bell_bump(&helpers.bell);
    }
    work(job, false);
    atomic_fetch_and(&helpers.door, ~OPEN);
    while (helpers.door)
        sched_yield();
    helpers.in_use = false;
}
