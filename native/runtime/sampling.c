#include "sampling.h"

#include <math.h>
#include <string.h>

#include "width.h"

#define EACH_BYTE UINT64_C(0x0101010101010101)
#define TOP_BITS (0x80 * EACH_BYTE)

/* ---- Either form of mask, read a word at a time. ---- */

/* Bit i: byte i is not zero. */
ES_INLINE uint64_t pack_eight(uint64_t bytes) {
    uint64_t tops = (((bytes & ~TOP_BITS) + ~TOP_BITS) | bytes) & TOP_BITS;
    return (tops >> 7) * UINT64_C(0x0102040810204080) >> 56;
}

/* Up to 64 of a row's choices, from `first` and before `end`. */
ES_INLINE uint64_t legal_from(const es_draw *draw, int64_t row, int32_t first, int32_t end) {
    const int32_t count = end - first < 64 ? end - first : 64;
    uint64_t legal = 0;
    if (draw->dense) {
        const int64_t at = row * draw->size + first, left = draw->rows * draw->size - at;
        for (int32_t i = 0; i < count; i += 8) {
            uint64_t bytes = 0;
            if (left - i >= 8)
                memcpy(&bytes, draw->dense + at + i, 8);
            else
                for (int32_t byte = 0; byte < left - i; byte++)
                    bytes |= (uint64_t)draw->dense[at + i + byte] << 8 * byte;
            legal |= pack_eight(bytes) << i;
        }
    } else {
        const uint64_t *word = draw->bits + row * ((draw->size + 63) / 64) + first / 64;
        const int shift = first % 64;
        legal = word[0] >> shift | (shift + count > 64 ? word[1] << (64 - shift) : 0);
    }
    return legal & UINT64_MAX >> (64 - count);
}

#define EACH_LEGAL(choice, draw, row, first, end)                                                  \
    for (int32_t base_ = first, choice; base_ < end; base_ += 64)                                  \
        for (uint64_t left_ = legal_from(draw, row, base_, end);                                   \
             left_ && (choice = base_ + __builtin_ctzll(left_), true); left_ &= left_ - 1)

/* ---- Uniform draws. They branch on nothing random, which a CPU could not predict. ---- */

/* How many bytes of `sums`, each below 128, are at most `n`. */
ES_INLINE int bytes_up_to(uint64_t sums, uint64_t n) {
    return __builtin_popcountll(((n * EACH_BYTE | TOP_BITS) - sums) & TOP_BITS);
}

ES_INLINE int nth_bit_of_byte(uint64_t byte, uint64_t n) {
    uint64_t spread = byte * EACH_BYTE & UINT64_C(0x8040201008040201);
    return bytes_up_to(((spread + ~TOP_BITS) >> 7 & EACH_BYTE) * EACH_BYTE, n);
}

/* The position of the set bit that has `n` others below it. */
ES_INLINE int nth_bit(uint64_t word, uint64_t n) {
    uint64_t sums = word - (word >> 1 & 0x55 * EACH_BYTE);
    sums = (sums & 0x33 * EACH_BYTE) + (sums >> 2 & 0x33 * EACH_BYTE);
    sums = ((sums + (sums >> 4)) & 0x0f * EACH_BYTE) * EACH_BYTE;
    const int shift = 8 * bytes_up_to(sums, n);
    return shift + nth_bit_of_byte(word >> shift & 0xff, n - (sums << 8 >> shift & 0xff));
}

ES_INLINE uint64_t below(uint64_t random, uint64_t n) {
    return ((random >> 32) * n + ((random & UINT32_MAX) * n >> 32)) >> 32;
}

typedef struct pick {
    int32_t choice;
    float log_prob;
} pick;

/* `logs[n]` is log(n), or negative until it is first needed. */
ES_INLINE es_draw_fault draw_uniform(const es_draw *draw, int64_t row, int32_t first, int32_t end,
                                     uint64_t random, float *logs, pick *out) {
    uint64_t legal = legal_from(draw, row, first, end);
    uint64_t count = (uint64_t)__builtin_popcountll(legal);
    for (int32_t base = first + 64; base < end; base += 64)
        count += (uint64_t)__builtin_popcountll(legal_from(draw, row, base, end));
    if (!count)
        return ES_NONE_LEGAL;
    uint64_t n = below(random, count);
    int32_t base = first;
    while (end - first > 64 && n >= (uint64_t)__builtin_popcountll(legal)) {
        n -= (uint64_t)__builtin_popcountll(legal);
        legal = legal_from(draw, row, base += 64, end);
    }
    out->choice = base + (end - first <= 8 ? nth_bit_of_byte(legal, n) : nth_bit(legal, n));
    if (count <= 64 && logs[count] < 0)
        logs[count] = logf((float)count);
    out->log_prob = -(count <= 64 ? logs[count] : logf((float)count));
    return ES_DRAWN;
}

/* ---- Softmax draws. ---- */

ES_INLINE double logit_at(const es_draw *draw, int64_t at) {
    return draw->logits ? draw->logits[at] : draw->wide_logits[at];
}

ES_INLINE bool has_nan(const es_draw *draw, int64_t from, int64_t count) {
    int found = 0;
    if (draw->logits)
        for (int64_t at = from; at < from + count; at++)
            found |= draw->logits[at] != draw->logits[at];
    else
        for (int64_t at = from; at < from + count; at++)
            found |= draw->wide_logits[at] != draw->wide_logits[at];
    return found;
}

ES_INLINE es_draw_fault draw_softmax(const es_draw *draw, int64_t row, int32_t first, int32_t end,
                                     uint64_t random, pick *out) {
    const int64_t start = row * draw->size;
    double most = -INFINITY, total = 0, *sums = draw->weights;
    int32_t count = 0;
    EACH_LEGAL(choice, draw, row, first, end) {
        double logit = sums[count++] = logit_at(draw, start + choice);
        most = logit > most ? logit : most;
    }
    if (!isfinite(most))
        return !count ? ES_NONE_LEGAL : most > 0 ? ES_INFINITE_LOGIT : ES_NONE_LIKELY;
    for (int32_t i = 0; i < count; i++)
        sums[i] = total += expf((float)(sums[i] - most));

    /* The target is below the total, so the sum that first passes it has a weight above zero. */
    const double target = total * ((double)(int64_t)(random >> 12) * 0x1p-52);
    uint64_t n = 0;
    for (int32_t i = 0; i < count; i++)
        n += sums[i] <= target;
    uint64_t legal = legal_from(draw, row, first, end);
    while (n >= (uint64_t)__builtin_popcountll(legal)) {
        n -= (uint64_t)__builtin_popcountll(legal);
        legal = legal_from(draw, row, first += 64, end);
    }
    out->choice = first + nth_bit(legal, n);
    out->log_prob = (float)(logit_at(draw, start + out->choice) - most) - logf((float)total);
    return ES_DRAWN;
}

/* ---- Every row. ---- */

ES_INLINE es_draw_fault draw_rows(const es_draw *draw, int32_t parts, bool weighted,
                                  int64_t *culprit) {
    const int32_t words = (draw->size + 63) / 64;
    const uint64_t spare = draw->bits ? ~(UINT64_MAX >> (-draw->size & 63)) : 0;
    uint64_t counter = es_hash(draw->seed);
    float logs[65];
    for (int count = 0; count <= 64; count++)
        logs[count] = -1;
    for (int64_t row = 0; row < draw->rows; row++) {
        if (spare && draw->bits[(row + 1) * words - 1] & spare)
            return *culprit = row, ES_SPARE_BITS;
        float log_prob = 0;
        for (int32_t part = 0, first = 0, end; part < parts; part++, first = end) {
            const uint64_t random = es_hash(counter += UINT64_C(0x9e3779b97f4a7c15));
            pick picked;
            end = parts == 1 ? draw->size : first + draw->nvec[part];
            es_draw_fault fault = weighted
                                      ? draw_softmax(draw, row, first, end, random, &picked)
                                      : draw_uniform(draw, row, first, end, random, logs, &picked);
            if (fault)
                return *culprit = row, fault;
            draw->actions[row * parts + part] = picked.choice - first;
            log_prob += picked.log_prob;
        }
        draw->log_probs[row] = log_prob;
    }
    return ES_DRAWN;
}

ES_INLINE es_draw_fault draw_all(const es_draw *given, int64_t *culprit) {
    const es_draw draw = *given; /* A copy that no store can alias stays in registers. */
    if (!draw.logits && !draw.wide_logits)
        return draw.parts == 1 ? draw_rows(&draw, 1, false, culprit)
                               : draw_rows(&draw, draw.parts, false, culprit);
    if (!has_nan(&draw, 0, draw.rows * draw.size))
        return draw_rows(&draw, draw.parts, true, culprit);
    for (*culprit = 0; *culprit + 1 < draw.rows; ++*culprit)
        if (has_nan(&draw, *culprit * draw.size, draw.size))
            break;
    return ES_NAN_LOGIT;
}

ES_AT_EACH_WIDTH(es_draw_fault, draw_at, draw_all, (const es_draw *draw, int64_t *row), (draw, row))

es_draw_fault es_sample_legal(es_width width, const es_draw *draw, int64_t *row) {
    return draw_at(width, draw, row);
}
