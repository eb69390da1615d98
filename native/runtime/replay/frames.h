/* The frame log: an endless run of bytes, of which the newest are kept in a ring of chunks.
 *
 * A frame's position in the log is never given to another, and its bytes never change. So a reader
 * needs no lock: it copies, and then checks that the floor has not passed what it copied. Changes
 * need the store's lock, and each takes effect by one store, so that a kill cannot leave half of
 * it.
 */
#ifndef ES_FRAMES_H
#define ES_FRAMES_H

#include "row.h"

/* In the segment. Chunk n covers the positions from n << shift on. */
typedef struct es_frames_state {
    int64_t first, count; /* The chunks that are kept. */
    int64_t head;         /* Where the next frame goes. */
} es_frames_state;

typedef struct es_chunk {
    int64_t place;        /* Where its bytes are, in chunks. */
    int64_t needed_until; /* One past the newest row with a frame that starts in it. */
} es_chunk;

/* One process's view. Fill the first line; es_store_open does the rest. */
typedef struct es_frames {
    int64_t shift, least_chunks, most_chunks;

    es_frames_state *state;
    es_chunk *chunks; /* Chunk n is at n & mask. */
    int64_t mask;
    uint8_t *bytes;
    int descriptor; /* The segment's, in which `bytes` starts at `offset`. */
    int64_t offset;
} es_frames;

/* Empties the log, so that it goes on from `position`, or from the start of its chunk. */
void es_frames_restart(const es_frames *frames, int64_t position);
/* Adds a chunk. False if the segment would pass `allowance` bytes, or shared memory is full. */
bool es_frames_grow(const es_frames *frames, int64_t allowance);
/* Makes the oldest chunk the newest. */
void es_frames_recycle(const es_frames *frames);

void es_frames_write(const es_frames *frames, int64_t position, const uint8_t *in, size_t bytes);
void es_frames_read(const es_frames *frames, int64_t position, uint8_t *out, size_t bytes);
bool es_frames_equal(const es_frames *frames, int64_t position, const uint8_t *in, size_t bytes);
/* The lowest position that is kept. What was read from there on, before this call, is sound. */
int64_t es_frames_floor(const es_frames *frames);

static inline es_chunk *es_chunk_of(const es_frames *frames, int64_t position) {
    return &frames->chunks[position >> frames->shift & frames->mask];
}

/* The bytes at a position. `bytes` is cut to those that lie in the same chunk. */
static inline uint8_t *es_frames_locate(const es_frames *frames, int64_t position, size_t *bytes) {
    const int64_t size = INT64_C(1) << frames->shift, within = position & (size - 1);
    const int64_t place = __atomic_load_n(&es_chunk_of(frames, position)->place, __ATOMIC_RELAXED);
    *bytes = (size_t)es_least((int64_t)*bytes, size - within);
    return frames->bytes + place * size + within;
}

/* The position at which a write would need another chunk. */
static inline int64_t es_frames_end(const es_frames *frames) {
    return (frames->state->first + frames->state->count) << frames->shift;
}

#endif
