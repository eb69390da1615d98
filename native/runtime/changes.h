/* Pictures and frame stacks, as their changes since the last ones that were sent.
 *
 * A frame is cut into groups of 8 blocks of 8 words of 8 bytes, and its end is padded with zeros.
 * The encoding has four parts:
 *   1. for stacks, a byte for each env: whether its older frames move down by one first;
 *   2. a byte for each group, with a bit for each of its blocks that changed;
 *   3. a byte for each such block, with a bit for each of its words that changed;
 *   4. the new value of each such word. */
#ifndef ES_CHANGES_H
#define ES_CHANGES_H

#include <stddef.h>
#include <stdint.h>

#include "envserver.h"

typedef struct es_pictures {
    size_t envs, frames, frame_bytes;
} es_pictures;

/* The room that `marks` needs. */
size_t es_marks_bytes(es_pictures shape);

/* Writes parts 1 to 3 to `marks`, and returns the size of all four. */
size_t es_find_changes(es_width width, es_pictures shape, const uint8_t *now, uint8_t *before,
                       uint8_t *marks);
/* Must follow es_find_changes. Writes the encoding, and makes `before` equal to `now`. */
void es_write_changes(es_pictures shape, const uint8_t *now, uint8_t *before, const uint8_t *marks,
                      uint8_t *out);

/* The size of the encoding that starts at `data`. If it is cut short, more than `size`. */
size_t es_measure_changes(es_pictures shape, const uint8_t *data, size_t size);
/* `data` must have been measured. */
void es_apply_changes(es_pictures shape, const uint8_t *data, uint8_t *pictures);

#endif
