/* Arrays of finished rows -> the store. Frames that were added lately are found by their hash. */
#ifndef ES_ADDING_H
#define ES_ADDING_H

#include "store.h"

typedef struct es_input {
    es_column column;
    const uint8_t *data;
    size_t stride; /* From one row to the next. */
} es_input;

typedef struct es_addition {
    int64_t count;
    const es_input *inputs;
    int32_t input_count;
    const void *errors;    /* NULL: the rows get the highest priority now stored. */
    int64_t sender, token; /* Unless the sender is 0, a repeat stores only what is still missing. */
} es_addition;

es_outcome es_store_add(es_store *store, const es_addition *addition);

#endif
