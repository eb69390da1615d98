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

ES_INLINE bool has_spare_bits(const es_draw *draw, int64_t row) {
    const int32_t words = (draw->size + 63) / 64;
    return draw->bits[(row + 1) * words - 1] & ~(UINT64_MAX >> (-draw->size & 63));
}

/* SplitMix64, read at this part's own place in its stream. */
ES_INLINE uint64_t random_for(const es_draw *draw, int64_t row, int32_t part) {
    const uint64_t place = (uint64_t)(draw->seeds ? part : row * draw->parts + part);
    return es_hash((draw->seeds ? draw->seeds[row] : draw->seed) +
                   place * UINT64_C(0x9e3779b97f4a7c15));
}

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

/* The place among a part's choices of one of its `*count` legal ones. */
ES_INLINE int32_t pick_uniformly(const es_draw *draw, int64_t row, int32_t first, int32_t end,
                                 uint64_t random, uint64_t *count) {
    uint64_t legal = legal_from(draw, row, first, end);
    *count = (uint64_t)__builtin_popcountll(legal);
    for (int32_t base = first + 64; base < end; base += 64)
        *count += (uint64_t)__builtin_popcountll(legal_from(draw, row, base, end));
    if (!*count)
        return 0;
    uint64_t n = below(random, *count);
    if (end - first <= 8)
        return nth_bit_of_byte(legal, n);
    int32_t base = first;
    while (n >= (uint64_t)__builtin_popcountll(legal)) {
        n -= (uint64_t)__builtin_popcountll(legal);
        legal = legal_from(draw, row, base += 64, end);
    }
    return base - first + nth_bit(legal, n);
}

ES_INLINE es_draw_fault draw_uniform(const es_draw *draw, int32_t parts, int64_t *culprit) {
    float logs[65] = {0}; /* Of each count, once it has been needed. */
    for (int64_t row = 0; row < draw->rows; row++) {
        float log_prob = 0;
        for (int32_t part = 0, first = 0, end; part < parts; part++, first = end) {
            uint64_t count;
            end = parts == 1 ? draw->size : first + draw->nvec[part];
            draw->actions[row * parts + part] =
                pick_uniformly(draw, row, first, end, random_for(draw, row, part), &count);
            if (!count)
                return *culprit = row, ES_NONE_LEGAL;
            if (count <= 64 && (logs[count] == 0) & (count > 1))
                logs[count] = logf((float)count);
            log_prob -= count <= 64 ? logs[count] : logf((float)count);
        }
        draw->log_probs[row] = log_prob;
    }
    return ES_DRAWN;
}

/* ---- Softmax draws. A tile of rows is turned on its side, so that each is a vector's lane. ----
 */

/* For x <= 0, within 3e-7 of its value; exactly 0 below -87. Unlike expf, it vectorises. */
ES_INLINE float exponential(float x) {
    const float clamped = x < -87 ? -87 : x, shifted = clamped * 1.44269504f + 0x1.8p23f;
    const float k = shifted - 0x1.8p23f, r = clamped - k * 0.693359375f + k * 2.12194440e-4f;
    float y = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    y = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * y)));
    uint32_t bits, power;
    memcpy(&bits, &y, 4);
    memcpy(&power, &shifted, 4);
    bits += power << 23;
    memcpy(&y, &bits, 4);
    return x < -87 ? 0 : y;
}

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

/* Writes the legal logits down a lane that holds -inf. Returns whether there were any. */
ES_INLINE bool fill_lane(const es_draw *draw, int64_t row, int32_t first, int32_t end, double *lane,
                         int lanes) {
    uint64_t any = 0;
    for (int32_t base = first; base < end; base += 64) {
        uint64_t legal = legal_from(draw, row, base, end);
        any |= legal;
        /* A short row repeats its last store, and so spares the CPU a guess at the loop's end. */
        for (int n = end - first <= 8 && legal ? end - first : __builtin_popcountll(legal); n;
             n--) {
            const int32_t choice = base + __builtin_ctzll(legal);
            const uint64_t rest = legal & (legal - 1);
            lane[(int64_t)(choice - first) * lanes] = logit_at(draw, row * draw->size + choice);
            legal = rest | (legal & -(uint64_t)!rest);
        }
    }
    return any;
}

/* A loop across the lanes is kept rolled, or it would no longer be vectorised. */
ES_INLINE es_draw_fault draw_tile(const es_draw *draw, int64_t top, int lanes, int32_t part,
                                  int32_t first, int64_t *culprit) {
    const int64_t choices = draw->nvec[part];
    double *restrict tile = draw->scratch, most[ES_DRAW_LANES], total[ES_DRAW_LANES];
    double target[ES_DRAW_LANES];
    int64_t picked[ES_DRAW_LANES];
    for (int64_t i = 0; i < choices * lanes; i++)
        tile[i] = -INFINITY;
    for (int lane = 0; lane < lanes; lane++) {
        if (!fill_lane(draw, top + lane, first, first + (int32_t)choices, tile + lane, lanes))
            return *culprit = top + lane, ES_NONE_LEGAL;
        most[lane] = -INFINITY, total[lane] = 0, picked[lane] = 0;
    }
    for (const double *cell = tile; cell < tile + choices * lanes; cell += lanes)
#pragma GCC unroll 1
        for (int lane = 0; lane < lanes; lane++)
            most[lane] = cell[lane] > most[lane] ? cell[lane] : most[lane];
    for (int lane = 0; lane < lanes; lane++)
        if (!isfinite(most[lane]))
            return *culprit = top + lane, most[lane] > 0 ? ES_INFINITE_LOGIT : ES_NONE_LIKELY;
    for (double *cell = tile; cell < tile + choices * lanes; cell += lanes)
#pragma GCC unroll 1
        for (int lane = 0; lane < lanes; lane++)
            cell[lane] = total[lane] += exponential((float)(cell[lane] - most[lane]));

    /* A target is below its total, so the sum that first passes it has a weight above zero. */
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; lane++)
        target[lane] =
            total[lane] * ((double)(int64_t)(random_for(draw, top + lane, part) >> 12) * 0x1p-52);
    for (const double *cell = tile; cell < tile + choices * lanes; cell += lanes)
#pragma GCC unroll 1
        for (int lane = 0; lane < lanes; lane++)
            picked[lane] += cell[lane] <= target[lane];
    for (int64_t lane = 0, row = top; lane < lanes; lane++, row++) {
        const double logit = logit_at(draw, row * draw->size + first + picked[lane]);
        const float log_prob = (float)(logit - most[lane]) - logf((float)total[lane]);
        draw->actions[row * draw->parts + part] = picked[lane];
        draw->log_probs[row] = part ? draw->log_probs[row] + log_prob : log_prob;
    }
    return ES_DRAWN;
}

ES_INLINE es_draw_fault draw_softmax(const es_draw *draw, int64_t *culprit) {
    if (has_nan(draw, 0, draw->rows * draw->size)) {
        for (*culprit = 0; *culprit + 1 < draw->rows; ++*culprit)
            if (has_nan(draw, *culprit * draw->size, draw->size))
                break;
        return ES_NAN_LOGIT;
    }
    es_draw_fault fault = ES_DRAWN;
    for (int64_t top = 0, lanes; !fault && top < draw->rows; top += lanes) {
        lanes = es_draw_lanes(draw->rows - top);
        for (int32_t part = 0, first = 0; !fault && part < draw->parts; first += draw->nvec[part++])
            fault = lanes == 1 ? draw_tile(draw, top, 1, part, first, culprit)
                               : draw_tile(draw, top, ES_DRAW_LANES, part, first, culprit);
    }
    return fault;
}

ES_INLINE es_draw_fault draw_all(const es_draw *given, int64_t *culprit) {
    es_draw draw = *given; /* A copy that no store can alias stays in registers. */
    draw.seed = es_hash(draw.seed);
    for (int64_t row = 0; draw.bits && draw.size % 64 && row < draw.rows; row++)
        if (has_spare_bits(&draw, row))
            return *culprit = row, ES_SPARE_BITS;
    if (draw.logits || draw.wide_logits)
        return draw_softmax(&draw, culprit);
    return draw.parts == 1 ? draw_uniform(&draw, 1, culprit)
                           : draw_uniform(&draw, draw.parts, culprit);
}

ES_AT_EACH_WIDTH(es_draw_fault, draw_at, draw_all, (const es_draw *draw, int64_t *row), (draw, row))

es_draw_fault es_sample_legal(es_width width, const es_draw *draw, int64_t *row) {
    return draw_at(width, draw, row);
}

/* ---- Normal draws, two at a time by Marsaglia's polar method. ---- */

static void normal_pair(es_rng *rng, float *pair) {
    double x, y, square;
    do {
        x = es_uniform(rng, -1, 1), y = es_uniform(rng, -1, 1);
        square = x * x + y * y;
    } while (square >= 1 || square == 0);
    const double scale = sqrt(-2 * log(square) / square);
    pair[0] = (float)(x * scale), pair[1] = (float)(y * scale);
}

bool es_sample_normal(uint64_t seed, int32_t size, const float *mean, const float *log_std,
                      float *action, float *log_prob) {
    es_rng rng = es_seeded(seed);
    double total = size * -0.91893853320467274; /* -log(2 pi) / 2 */
    float pair[2] = {0};
    for (int32_t i = 0; i < size; i++) {
        if (i % 2 == 0)
            normal_pair(&rng, pair);
        const float std = expf(log_std[i]);
        action[i] = mean[i] + std * pair[i % 2];
        /* Of the action as it was rounded, which is what a learner will compute. */
        const double z = (action[i] - mean[i]) / std;
        total -= z * z / 2 + log_std[i];
    }
    return isfinite(*log_prob = (float)total);
}
