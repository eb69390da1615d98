/* The store -> a sample's arrays. Rows are drawn and copied under the lock; their frames, which are
 * nearly all of the bytes, are copied after it is let go. */
#ifndef ES_SAMPLING_H
#define ES_SAMPLING_H

#include "store.h"

#define ES_FUTURE_STEPS 1000 /* How far ahead a future view may lie. */

typedef struct es_output {
    es_column column;
    bool later; /* It comes from each draw's later view, and not from each of its steps. */
    uint8_t *data;
} es_output;

/* A draw is one row, or with a `length` so many steps of its episode, padded with zeros. Its later
 * view is the one after those steps, or with `future` any that follows the row. */
typedef struct es_draw {
    int64_t count, length, min_size;
    bool future;
    bool again;     /* It takes the place of the last sample, and is not counted. */
    bool positions; /* Outputs get their frames' positions, for es_store_expand; -1 is padding. */
    int64_t *ids;
    float *weights;
    const es_output *outputs;
    int32_t output_count;
} es_draw;

es_outcome es_store_draw(es_store *store, const es_draw *draw);

#endif
