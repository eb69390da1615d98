/* One env's action mask in the segment. The packed form is always kept; the dense one if asked. */
#ifndef ES_MASKS_H
#define ES_MASKS_H

#include <string.h>

#include "rows.h"

static inline uint64_t *es_mask_row(const es_rows *rows, int64_t row) {
    return rows->mask_bits + row * rows->mask_words;
}

/* Clears the spare bits, and brings the dense form into line with the packed one. */
static inline void es_mask_publish(const es_rows *rows, int64_t row) {
    const int32_t size = rows->mask_size;
    uint64_t *bits = es_mask_row(rows, row);
    bits[rows->mask_words - 1] &= UINT64_MAX >> (-size & 63);
    if (!rows->mask)
        return;
    uint8_t *dense = rows->mask + row * size;
    for (int32_t action = 0; action < size; action += 8) {
        uint64_t byte = bits[action / 64] >> (action % 64) & 0xff;
        uint64_t spread = byte * UINT64_C(0x0101010101010101) & UINT64_C(0x8040201008040201);
        spread = (spread + UINT64_C(0x7f7f7f7f7f7f7f7f)) >> 7 & UINT64_C(0x0101010101010101);
        int32_t left = size - action;
        if (left >= 8) {
            memcpy(dense + action, &spread, 8);
        } else if (left >= 4) { /* Two stores that overlap, so that the next row is left alone. */
            uint32_t head = (uint32_t)spread, tail = (uint32_t)(spread >> 8 * (left - 4));
            memcpy(dense + action, &head, 4);
            memcpy(dense + size - 4, &tail, 4);
        } else {
            for (int32_t i = 0; i < left; i++)
                dense[action + i] = (uint8_t)(spread >> 8 * i);
        }
    }
}

/* Whether every component of the action has a legal value. */
static inline bool es_mask_is_playable(const es_rows *rows, int64_t row) {
    const uint64_t *bits = es_mask_row(rows, row);
    if (rows->action_size == 1) {
        uint64_t any = bits[0];
        for (int32_t word = 1; !any && word < rows->mask_words; word++)
            any = bits[word];
        return any;
    }
    for (int32_t part = 0, end = 0; part < rows->action_size; part++) {
        int32_t action = end;
        end += rows->action_high[part] - rows->action_low[part] + 1;
        while (action < end && !es_allows(bits, action))
            action++;
        if (action == end)
            return false;
    }
    return true;
}

static inline void es_mask_allow_all(const es_rows *rows, int64_t row) {
    memset(es_mask_row(rows, row), 0xff, (size_t)rows->mask_words * 8);
    es_mask_publish(rows, row);
}

#endif
