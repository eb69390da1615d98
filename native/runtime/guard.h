/* For `envserver check`: wraps the driver of a run of one env, and watches the memory that
 * follows its state, its rewards and its mask. */
#ifndef ES_GUARD_H
#define ES_GUARD_H

#include "driver.h"

typedef struct es_guard {
    es_driver inner; /* Zero the guard and fill this. */
    const es_rows *rows;
    uint8_t *after_state;
    uint64_t *bits;
    const char *fault;
    char message[256];
} es_guard;

es_driver es_guard_driver(es_guard *guard);

#endif
