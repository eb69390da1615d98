#include "guard.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GUARD_BYTES 16384
#define SPARE_WORDS 4096
#define PATTERN 0xa5

/* The end of the last byte that is not the pattern, or 0. */
static size_t damage(const uint8_t *bytes, size_t size) {
    if (bytes[0] == PATTERN && !memcmp(bytes, bytes + 1, size - 1))
        return 0;
    while (bytes[size - 1] == PATTERN)
        size--;
    return size;
}

static const char *inspect(es_guard *guard, const char *hook, const char *error) {
    size_t past = damage(guard->after_state, GUARD_BYTES);
    if (!past)
        return guard->fault ? guard->fault : error;
    snprintf(guard->message, sizeof guard->message,
             "%s writes %zu bytes past the end of its state; .state_size is %zu", hook, past,
             guard->inner.state_size);
    return guard->message;
}

static const char *init(void *self, const es_rows *rows, es_run *run) {
    es_guard *guard = self;
    size_t used =
        guard->inner.state_size * (size_t)(guard->inner.whole_blocks ? ES_BLOCK : rows->agents);
    guard->rows = rows;
    guard->after_state = memset((uint8_t *)run->state + used, PATTERN, GUARD_BYTES);
    guard->bits = calloc((size_t)rows->mask_words + SPARE_WORDS, sizeof(uint64_t));
    if (!guard->bits)
        return "there is not enough memory";
    return inspect(guard, "init", guard->inner.init(guard->inner.self, rows, run));
}

static void close_run(void *self, es_run *run) {
    es_guard *guard = self;
    if (guard->inner.close)
        guard->inner.close(guard->inner.self, run);
    free(guard->bits);
}

static const char *step(void *self, es_group *group, es_turn *turn) {
    es_guard *guard = self;
    size_t used = (size_t)guard->rows->seats * sizeof(float), rest = sizeof turn->reward - used;
    uint8_t *after_rewards = memset((uint8_t *)turn->reward + used, PATTERN, rest);
    const char *error = guard->inner.step(guard->inner.self, group, turn);
    /* A block may fill all of its lanes. Adding to the pattern, a tiny float, changes it too. */
    if (!guard->inner.whole_blocks && damage(after_rewards, rest))
        return "step writes past its rewards; it has one for each seat";
    return inspect(guard, "step", error);
}

static const char *step_run(void *self, es_run *run) {
    es_guard *guard = self;
    return inspect(guard, "step", guard->inner.step_run(guard->inner.self, run));
}

static const char *reset(void *self, es_group *group, int lane, const uint64_t *seed) {
    es_guard *guard = self;
    return inspect(guard, "reset", guard->inner.reset(guard->inner.self, group, lane, seed));
}

static void mask(void *self, es_group *group, int lane, uint64_t *bits) {
    es_guard *guard = self;
    const int32_t size = guard->rows->mask_size, words = guard->rows->mask_words;
    guard->inner.mask(guard->inner.self, group, lane, guard->bits);
    uint64_t stray = size % 64 ? guard->bits[words - 1] >> size % 64 : 0;
    for (int32_t word = words; word < words + SPARE_WORDS; word++)
        stray |= guard->bits[word];
    if (stray)
        guard->fault = "mask allows an action that is past the end of the action space";
    memcpy(bits, guard->bits, (size_t)words * sizeof *bits);
    memset(guard->bits, 0, (size_t)words * sizeof *bits);
}

es_driver es_guard_driver(es_guard *guard) {
    return (es_driver){.self = guard,
                       .state_size = guard->inner.state_size + GUARD_BYTES,
                       .whole_blocks = guard->inner.whole_blocks,
                       .init = init,
                       .close = close_run,
                       .step = step,
                       .reset = reset,
                       .mask = guard->inner.mask ? mask : NULL,
                       .step_run = guard->inner.step_run ? step_run : NULL};
}
