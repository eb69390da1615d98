/* A replay's segment: a header, the priority tree, then a ring of rows.
 *
 * Workers and the replay process share it under one robust mutex, and any of them may be killed
 * at any instruction. A writer names its rows before it touches them; whoever finds the last
 * holder dead voids those rows and rebuilds the tree.
 *
 * The n-th row ever written has the serial number n, the slot n % capacity and the id
 * first_id + n. */
#ifndef ES_STORE_H
#define ES_STORE_H

#include <stdbool.h>
#include <string.h>

#include "tree.h"

#define ES_STORE_HEADER_BYTES 256

/* The segment's first bytes, written under the lock. envserver/replay/service/tally.py has its
 * twin. */
typedef struct es_tally {
    int64_t written, size, first_id;
    int64_t batches, sampled, updated, dropped;
    int64_t repairs;
} es_tally;

/* One process's view. Fill the fields down to `patience_ns`, then call es_store_place. */
typedef struct es_store {
    int64_t capacity;
    size_t row_bytes;
    double alpha, beta, beta_increment, epsilon, max_error;
    uint64_t seed;
    int64_t patience_ns; /* For the lock; zero waits for ever. */

    struct es_store_header *header;
    es_tree tree;
    uint8_t *rows;
} es_store;

typedef enum es_outcome {
    ES_DONE,
    ES_LOCKED,  /* Its holder is alive, and did not let go in time. */
    ES_TOO_FEW, /* Fewer rows than a sample asked for. */
    ES_NOT_FINITE,
    ES_UNKNOWN_ID
} es_outcome;

/* A sample's arrays. Column c takes the next widths[c] bytes of each row. */
typedef struct es_sample {
    int64_t count, *ids;
    float *weights;
    int32_t column_count;
    const size_t *widths;
    uint8_t *const *columns;
} es_sample;

/* All of a segment but its rows. */
size_t es_store_overhead(int64_t capacity);
void es_store_place(es_store *store, void *memory);

/* Before anyone else maps it: begin, restore any rows, then finish. Until then it is not ready,
 * and may be begun again. A record is a float64 priority, then a row. */
bool es_store_is_ready(const es_store *store);
void es_store_begin(es_store *store, const es_tally *tally);
es_outcome es_store_restore(es_store *store, int64_t serial, const uint8_t *records, int64_t count);
void es_store_finish(es_store *store);

/* An outcome other than ES_DONE means that nothing changed. `errors` need not be aligned, nor
 * `ids`. With no errors, rows get the highest priority now stored. */
es_outcome es_store_add(es_store *store, const uint8_t *rows, int64_t count, const void *errors);
es_outcome es_store_update(es_store *store, const void *ids, const void *errors, int64_t count,
                           int64_t *dropped);
es_outcome es_store_sample(es_store *store, int64_t min_size, const es_sample *sample);
es_outcome es_store_tally(es_store *store, es_tally *tally, double *total);
/* The records now in the slots of these serial numbers. */
es_outcome es_store_export(es_store *store, int64_t serial, uint8_t *records, int64_t count);

/* memcpy, without the call for the few bytes that most fields have. */
static inline void es_copy(void *__restrict target, const void *__restrict source, size_t bytes) {
    uint8_t *to = (uint8_t *)target;
    const uint8_t *from = (const uint8_t *)source;
    if (bytes - 16 <= 16) {
        memcpy(to, from, 16);
        memcpy(to + bytes - 16, from + bytes - 16, 16);
    } else if (bytes - 8 < 8) {
        memcpy(to, from, 8);
        memcpy(to + bytes - 8, from + bytes - 8, 8);
    } else if (bytes - 4 < 4) {
        memcpy(to, from, 4);
        memcpy(to + bytes - 4, from + bytes - 4, 4);
    } else {
        memcpy(to, from, bytes);
    }
}

#endif
