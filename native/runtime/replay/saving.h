/* Blocks of rows, out of a store that is in use and into one that is not yet ready.
 *
 * A row's bytes never change. What can change is its state: the block's float64 priorities, and
 * then its uint32 links. */
#ifndef ES_SAVING_H
#define ES_SAVING_H

#include "store.h"

#define ES_STATE_BYTES 12

typedef struct es_row_block {
    int64_t first, stop; /* Serial numbers. */
    int64_t low, high;   /* The part of the frame log that its rows use, if it has them. */
    int64_t floor;       /* No row that was stored at the time used anything lower. */
} es_row_block;

/* Narrows the block to its newest `count` rows that are stored, and copies those. `rows` may be
 * NULL. */
es_outcome es_store_export(es_store *store, es_row_block *block, int64_t count, uint8_t *states,
                           uint8_t *rows);
es_outcome es_store_export_receipts(es_store *store, es_receipt *receipts);

/* First make room for the frames from `floor` to `head`, and write them with es_frames_write. */
es_outcome es_store_restore_log(es_store *store, int64_t floor, int64_t head);
/* `rows` is NULL for rows that are in place already. */
es_outcome es_store_restore(es_store *store, int64_t first, int64_t count, const uint8_t *states,
                            const uint8_t *rows);

#endif
