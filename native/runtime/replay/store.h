/* A replay's segment: a header, the priority tree, links, a ring of rows, and the frame log.
 *
 * The n-th row ever written has the serial number n, the slot n % capacity and the id first_id + n.
 * Its link is how many rows later its episode's next step was written, or 0.
 *
 * Its users share one robust mutex, and any of them may be killed at any instruction. The rows that
 * count are those from `oldest` up to `written`. A writer moves `oldest` past a row before it
 * touches that row or its frames, and moves `written` only over rows that are whole. Whoever finds
 * the last holder dead therefore has only to clear the other slots, and rebuild the tree. */
#ifndef ES_STORE_H
#define ES_STORE_H

#include <pthread.h>

#include "envserver.h"
#include "frames.h"
#include "tree.h"

#define ES_RECEIPTS 1024

/* Within these, no sum overflows and no row's priority reads as empty. */
#define ES_LEAST_PRIORITY 1e-150
#define ES_MOST_PRIORITY 1e150

/* envserver/replay/stats.py has its twin. */
typedef struct es_stats {
    int64_t written, size, first_id;
    int64_t batches, sampled, updated, dropped;
    int64_t repairs, oldest, evicted, saved_ns;
} es_stats;

/* How much of a sender's latest add is stored, so that it can be sent again safely. */
typedef struct es_receipt {
    int64_t sender, token;
    int64_t stored, stop; /* So many of its rows, the last of them just before this serial. */
} es_receipt;

/* Written under the lock, unless a field says otherwise. */
typedef struct es_store_header {
    int64_t allowance; /* The size that the segment may grow to. Written by the coordinator. */
    es_stats stats;
    int64_t row_bytes; /* Zero until it is ready. */
    int64_t bounded;   /* A pool has set bounds on the actions. Written by the replay's process. */
    int64_t closed;    /* Its last save has begun. */
    int64_t adding;    /* One more than the index of the receipt whose add is under way. */
    int64_t adding_from; /* The serial number that the add's first row would have. */
    es_frames_state frames;
    pthread_mutex_t lock;
    es_receipt receipts[ES_RECEIPTS];
    int64_t kept_from, kept_until_ns; /* Written by es_store_keep, with no lock. */
} es_store_header;

/* One process's view. Fill the fields down to the first line of `frames`, then open it. */
typedef struct es_store {
    int64_t capacity;
    double alpha, beta, beta_increment, epsilon, max_error;
    uint64_t seed;
    int64_t timeout_ns; /* For the lock; zero waits for ever. */
    es_width width;
    es_row_format format;
    es_frames frames;

    es_store_header *header;
    size_t mapped_bytes;
    es_tree tree;
    uint32_t *links;
    uint8_t *rows;
    int64_t most_row_bytes; /* That one row can log. */
    int64_t claim_limit;    /* So many rows cannot push their own frames out of the log. */
    int64_t *seen;          /* For es_store_add: by a frame's hash, one more than its position. */
    int64_t
        stepless_until; /* For es_store_draw: it found no step when so many rows were written. */
} es_store;

typedef enum es_outcome {
    ES_DONE,
    ES_LOCKED,   /* Its holder is alive, and did not let go in time. */
    ES_OUTDATED, /* The rows have another format by now. */
    ES_CLOSED,
    ES_SAVING,  /* A save has yet to copy the rows that would be overwritten. */
    ES_TOO_FEW, /* Fewer rows than a sample asked for. */
    ES_NOT_FINITE,
    ES_UNKNOWN_ID,
    ES_UNSOUND, /* What was to be restored cannot have been saved. */
    ES_NO_MEMORY
} es_outcome;

/* The size of a new segment. */
size_t es_store_bytes(es_store *store);
/* Maps a segment, and takes the descriptor. False, with errno set, if it cannot. */
bool es_store_open(es_store *store, int descriptor, bool writable);
void es_store_close(es_store *store);

/* Before anyone else uses it: begin, restore any rows, then finish. Until then it is not ready, and
 * may be begun again. */
void es_store_begin(es_store *store, const es_stats *stats);
void es_store_finish(es_store *store);
/* Gives a ready store this view's format of rows, if it has another. Any rows are dropped. */
es_outcome es_store_reformat(es_store *store);
/* Refuses adds and updates from now on. */
es_outcome es_store_seal(es_store *store);
/* For a save: writers leave the rows from `serial` on alone, from the next time that they lock. It
 * lapses after `span_ns`, so that a save that hangs or dies cannot stop them. 0 ends it. */
void es_store_keep(es_store *store, int64_t serial, int64_t span_ns);

/* Here and in the other headers, an outcome other than ES_DONE means that nothing changed. Arrays
 * of ids and errors need not be aligned. */
es_outcome es_store_update(es_store *store, const void *ids, const void *errors, int64_t count,
                           int64_t *dropped);
es_outcome es_store_stats(es_store *store, es_stats *stats, double *total);

/* ---- For those who write rows: lock, then claim, fill and commit in parts, then unlock. ---- */

es_outcome es_store_lock(es_store *store);
/* Locks if `count` rows can be written and drop none that is kept. If not, it naps, and the outcome
 * is ES_SAVING. */
es_outcome es_store_lock_with_room(es_store *store, int64_t count);
es_outcome es_store_unlock(es_store *store, es_outcome outcome);
bool es_all_finite(const void *errors, int64_t count);
/* The priority of a new row that has no error. */
double es_store_highest(const es_store *store);
/* Frees the slots of up to `count` rows from `written` on, which lie together. Returns how many. */
int64_t es_store_claim(es_store *store, int64_t count);
/* Logs a frame, and returns its position. The log grows if it must, and failing that the oldest
 * rows go early. */
int64_t es_store_append(es_store *store, const uint8_t *frame, size_t bytes);
void es_store_commit(es_store *store, int64_t count, const void *errors, double otherwise);
/* Brings the receipt of the add that is under way up to date. */
void es_store_end_add(es_store *store);

/* How far back in the log a new row may find its frames, for a writer that would like `wanted`.
 * Older ones are logged again, so that one slow env cannot keep the log from moving on. */
static inline int64_t es_store_reach(const es_store *store, int64_t wanted) {
    const int64_t size = store->frames.least_chunks << store->frames.shift;
    return es_most(size / 20, es_least(wanted, size / 2));
}

static inline bool es_store_reaches(const es_store *store, int64_t position, int64_t reach) {
    return position >= 0 && position >= store->header->frames.head - reach;
}

/* Keeps a frame for as long as this row, the newest to use it, is stored. */
static inline void es_store_hold(const es_store *store, int64_t position, int64_t serial) {
    es_chunk *chunk = es_chunk_of(&store->frames, position);
    chunk->needed_until = es_most(chunk->needed_until, serial + 1);
}

static inline uint8_t *es_store_row(const es_store *store, int64_t slot) {
    return store->rows + (size_t)slot * store->format.bytes;
}

#endif
