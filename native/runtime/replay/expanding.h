/* The positions of a sample's frames -> the frames, with no lock.
 *
 * This is nearly all of the time that a sample of images takes, so helpers share a large copy. */
#ifndef ES_EXPANDING_H
#define ES_EXPANDING_H

#include "store.h"

typedef struct es_expansion {
    es_column column;
    const void *positions; /* For each of `count` arrays; -1 gives one of zeros. */
    int64_t count;
    uint8_t *out;
} es_expansion;

/* ES_OUTDATED if some of the frames had been overwritten. */
es_outcome es_store_expand(const es_store *store, const es_expansion *expansions, int32_t count);

#endif
