#define _POSIX_C_SOURCE 200809L
#include "frames.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>

void es_frames_restart(const es_frames *frames, int64_t position) {
    const int64_t first = position >> frames->shift;
    *frames->state = (es_frames_state){first, frames->least_chunks, position};
    for (int64_t i = 0; i < frames->least_chunks; i++)
        frames->chunks[(first + i) & frames->mask] = (es_chunk){i, 0};
}

bool es_frames_grow(const es_frames *frames, int64_t allowance) {
    es_frames_state *state = frames->state;
    const int64_t size = INT64_C(1) << frames->shift, at = frames->offset + state->count * size;
    if (state->count == frames->most_chunks || at + size > allowance)
        return false;
    int error;
    do
        error = posix_fallocate(frames->descriptor, at, size);
    while (error == EINTR);
    if (error)
        return false;
    *es_chunk_of(frames, es_frames_end(frames)) = (es_chunk){state->count, 0};
    atomic_signal_fence(memory_order_seq_cst);
    state->count++;
    return true;
}

void es_frames_recycle(const es_frames *frames) {
    es_frames_state *state = frames->state;
    const int64_t place = frames->chunks[state->first & frames->mask].place;
    *es_chunk_of(frames, es_frames_end(frames)) = (es_chunk){place, 0};
    __atomic_store_n(&state->first, state->first + 1, __ATOMIC_RELEASE);
    /* Pairs with the fence in es_frames_floor: whoever sees a byte of the next frames sees the new
     * floor. It is a full fence, since memcpy may use stores that x86 does not order. */
    atomic_thread_fence(memory_order_seq_cst);
}

int64_t es_frames_floor(const es_frames *frames) {
    atomic_thread_fence(memory_order_acquire);
    return __atomic_load_n(&frames->state->first, __ATOMIC_RELAXED) << frames->shift;
}

void es_frames_write(const es_frames *frames, int64_t position, const uint8_t *in, size_t bytes) {
    for (size_t done = 0, part; (part = bytes - done); done += part) {
        uint8_t *to = es_frames_locate(frames, position + (int64_t)done, &part);
        memcpy(to, in + done, part);
    }
}

void es_frames_read(const es_frames *frames, int64_t position, uint8_t *out, size_t bytes) {
    for (size_t done = 0, part; (part = bytes - done); done += part) {
        const uint8_t *from = es_frames_locate(frames, position + (int64_t)done, &part);
        memcpy(out + done, from, part);
    }
}

bool es_frames_equal(const es_frames *frames, int64_t position, const uint8_t *in, size_t bytes) {
    for (size_t done = 0, part; (part = bytes - done); done += part) {
        const uint8_t *from = es_frames_locate(frames, position + (int64_t)done, &part);
        if (memcmp(in + done, from, part))
            return false;
    }
    return true;
}
