/* MT19937, the generator behind all of ALE's randomness. */
#ifndef ATARI_TWISTER_H
#define ATARI_TWISTER_H

#include <stdint.h>

enum { TWISTER_WORDS = 624, TWISTER_LAG = 397 };

typedef struct twister {
    uint32_t next, words[TWISTER_WORDS];
} twister;

static inline void twister_seed(twister *t, uint32_t seed) {
    t->next = 0;
    for (uint32_t i = 0; i < TWISTER_WORDS; i++) {
        t->words[i] = seed;
        seed = 1812433253u * (seed ^ seed >> 30) + i + 1;
    }
}

/* Renews one word a draw, so that a draw touches little memory. */
static inline uint32_t twister_draw(twister *t) {
    uint32_t i = t->next % TWISTER_WORDS;
    t->next = (i + 1) % TWISTER_WORDS;
    uint32_t y = (t->words[i] & 0x80000000u) | (t->words[t->next] & 0x7fffffffu);
    y = t->words[(i + TWISTER_LAG) % TWISTER_WORDS] ^ y >> 1 ^ (y & 1 ? 0x9908b0dfu : 0);
    t->words[i] = y;
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680u;
    y ^= y << 15 & 0xefc60000u;
    return y ^ y >> 18;
}

#endif
