/* Draws actions: a legal one per row of masks, uniformly or from the softmax of its logits; or one
 * from a normal distribution. */
#ifndef ES_SAMPLING_H
#define ES_SAMPLING_H

#include "envserver.h"

#define ES_DRAW_LANES 16

/* How many rows are drawn side by side. */
static inline int64_t es_draw_lanes(int64_t rows) {
    return rows < ES_DRAW_LANES ? 1 : ES_DRAW_LANES;
}

typedef struct es_draw {
    int64_t rows;
    int32_t size;         /* Choices in a row. */
    int32_t parts;        /* Of an action. Their choices run end to end. */
    const int32_t *nvec;  /* Choices in each part; they add up to `size`. */
    const uint8_t *dense; /* rows x size, or NULL. */
    const uint64_t *bits; /* Otherwise rows x ceil(size / 64). */
    const float *logits;  /* rows x size. Uniform if this and the next are NULL. */
    const double *wide_logits;
    uint64_t seed;

    double *scratch;  /* With logits: size x es_draw_lanes(rows). */
    int64_t *actions; /* rows x parts, each counted from its part's first choice. */
    float *log_probs; /* One per row, summed over the parts. */

    const uint64_t *seeds; /* If given, a hash for each row in place of `seed`. */
} es_draw;

typedef enum es_draw_fault {
    ES_DRAWN,
    ES_NONE_LEGAL,
    ES_SPARE_BITS,
    ES_NAN_LOGIT,
    ES_INFINITE_LOGIT,
    ES_NONE_LIKELY
} es_draw_fault;

/* On a fault, `*row` is where it lies. */
es_draw_fault es_sample_legal(es_width width, const es_draw *draw, int64_t *row);

/* One action of `size` independent parts. False unless it and its log-density are finite. */
bool es_sample_normal(uint64_t seed, int32_t size, const float *mean, const float *log_std,
                      float *action, float *log_prob);

#endif
