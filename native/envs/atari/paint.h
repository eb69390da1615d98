/* From bit planes to a row of pixels, at each vector width. */
#ifndef ATARI_PAINT_H
#define ATARI_PAINT_H

#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "masks.h"

/* Two bits choose a pixel's shade: 3 player 0, 2 player 1, 1 playfield, 0 background. */
typedef struct planes {
    mask low, high, lit;
} planes;

/* Writes the row from pixel `start` on. `shades` is in the order of the colour registers. */
typedef void painter(uint8_t *row, const planes *p, const uint8_t shades[4], int start);

ES_INLINE uint64_t eight_pixels(const mask *m, int x) {
    return tables.bytes[(*m)[x / 64] >> x % 64 & 0xff];
}

ES_INLINE uint64_t choose(uint64_t where, uint64_t set, uint64_t clear) {
    return clear ^ ((set ^ clear) & where);
}

static inline void paint_baseline(uint8_t *row, const planes *p, const uint8_t shades[4],
                                  int start) {
    const uint64_t each = 0x0101010101010101u;
    for (int x = start & ~7; x < WIDTH; x += 8) {
        uint64_t low = eight_pixels(&p->low, x), old;
        uint64_t pixels =
            choose(eight_pixels(&p->high, x), choose(low, each * shades[0], each * shades[1]),
                   choose(low, each * shades[2], each * shades[3]));
        memcpy(&old, row + x, 8);
        pixels =
            choose(eight_pixels(&tables.from[start], x), pixels & eight_pixels(&p->lit, x), old);
        memcpy(row + x, &pixels, 8);
    }
}

#if defined(__x86_64__)

/* All ones for each clear bit among 32. */
ES_TARGET_AVX2 static inline __m256i clear_pixels(const mask *m, int chunk) {
    const __m256i spread =
        _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    int32_t word;
    memcpy(&word, (const char *)m + 4 * chunk, 4);
    __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(word), spread);
    bytes = _mm256_and_si256(bytes, _mm256_set1_epi64x((long long)0x8040201008040201u));
    return _mm256_cmpeq_epi8(bytes, _mm256_setzero_si256());
}

ES_TARGET_AVX2 static inline void paint_avx2(uint8_t *row, const planes *p, const uint8_t shades[4],
                                             int start) {
    int32_t four;
    memcpy(&four, shades, 4);
    for (int chunk = start / 32; chunk < WIDTH / 32; chunk++) {
        __m256i *at = (__m256i *)row + chunk, high = clear_pixels(&p->high, chunk);
        __m256i index = _mm256_abs_epi8(
            _mm256_add_epi8(_mm256_add_epi8(high, high), clear_pixels(&p->low, chunk)));
        index = _mm256_or_si256(index, clear_pixels(&p->lit, chunk));
        __m256i pixels = _mm256_shuffle_epi8(_mm256_set1_epi32(four), index);
        if (start)
            pixels = _mm256_blendv_epi8(pixels, _mm256_loadu_si256(at),
                                        clear_pixels(&tables.from[start], chunk));
        _mm256_storeu_si256(at, pixels);
    }
}

ES_TARGET_AVX512 static inline void paint_avx512(uint8_t *row, const planes *p,
                                                 const uint8_t shades[4], int start) {
    __m512i shade[4];
    for (int i = 0; i < 4; i++)
        shade[i] = _mm512_set1_epi8((char)shades[i]);
    __asm__("" : : "r"(p) : "memory"); /* Loading a mask register beats extracting it. */
#pragma GCC unroll 3
    for (int chunk = 0; chunk < 3; chunk++) {
        __m512i pixels = _mm512_mask_blend_epi8(
            p->high[chunk], _mm512_mask_blend_epi8(p->low[chunk], shade[3], shade[2]),
            _mm512_mask_blend_epi8(p->low[chunk], shade[1], shade[0]));
        _mm512_mask_storeu_epi8(row + 64 * chunk, tables.from[start][chunk],
                                _mm512_maskz_mov_epi8(p->lit[chunk], pixels));
    }
}

#else
#define paint_avx2 paint_baseline
#define paint_avx512 paint_baseline
#endif

#endif
