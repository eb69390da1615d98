/* A few threads that share a process's large copies, since one core cannot use all of the memory's
 * bandwidth. Starting a thread takes as long as copying a small sample, so they stay, and sleep
 * between jobs. */
#ifndef ES_HELPERS_H
#define ES_HELPERS_H

#include <stdbool.h>
#include <stdint.h>

/* It takes parts of the job until none is left. */
typedef void es_work(void *job, bool is_helper);

/* Calls `work` here, and on any helpers that arrive before that call ends. Returns when all are
 * done. The helpers serve one caller at a time, and any other works alone. */
void es_share_work(es_work *work, void *job, int64_t wanted_helpers);

#endif
