#include "resize.h"

#include <float.h>
#include <math.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

enum { FIXED_ONE = 2048 }; /* The weights of an enlargement are whole numbers, out of this. */

/* Halves go to the even side. */
ES_INLINE uint8_t round_to_byte(float value) {
    float shifted = value + 0x1.8p23f;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    return (uint8_t)bits;
}

static void copy(const resizer *r, const uint8_t *source, uint8_t *target) {
    memcpy(target, source, (size_t)r->source_height * WIDTH);
}

/* ---- Shrinking by whole factors. ---- */

static void average_blocks(const resizer *r, const uint8_t *source, uint8_t *target) {
    const int tall = r->source_height / r->rows.size, wide = WIDTH / r->columns.size;
    const float share = 1.f / (float)(tall * wide);
    for (int y = 0; y < r->rows.size; y++) {
        uint16_t sums[WIDTH] = {0};
        for (int row = 0; row < tall; row++, source += WIDTH)
            for (int x = 0; x < WIDTH; x++)
                sums[x] += source[x];
        if (tall == 2 && wide == 2) {
            for (int x = 0; x < WIDTH / 2; x++)
                *target++ = (uint8_t)((sums[2 * x] + sums[2 * x + 1] + 2) / 4);
            continue;
        }
        for (int x = 0; x < WIDTH; x += wide) {
            int32_t sum = 0;
            for (int i = 0; i < wide; i++)
                sum += sums[x + i];
            *target++ = round_to_byte((float)sum * share);
        }
    }
}

/* ---- Enlarging, along either axis. ---- */

static void weigh_pairs(axis *a, int source_size, bool is_horizontal) {
    const double gain = (double)a->size / source_size, scale = 1 / gain;
    for (int i = 0; i < a->size; i++) {
        int first = (int)(i * scale);
        float share = (float)(i + 1 - (first + 1) * gain);
        share =
            share <= 0 || (is_horizontal && first >= source_size - 1) ? 0 : share - floorf(share);
        a->first[i] = (uint8_t)(first < source_size ? first : source_size - 1);
        a->weights[2 * i] = rintf((1 - share) * FIXED_ONE);
        a->weights[2 * i + 1] = rintf(share * FIXED_ONE);
    }
}

static void stretch_row(const axis *columns, const uint8_t *row, int32_t *out) {
    for (int x = 0; x < columns->size; x++) {
        const uint8_t *pair = row + columns->first[x];
        const float *weights = &columns->weights[2 * x];
        out[x] = ((int32_t)weights[0] * pair[0] + (int32_t)weights[1] * pair[1]) >> 4;
    }
}

static void enlarge(const resizer *r, const uint8_t *source, uint8_t *target) {
    int32_t upper[MAX_SIDE], lower[MAX_SIDE];
    for (int y = 0; y < r->rows.size; y++) {
        const int row = r->rows.first[y], next = row + (row + 1 < r->source_height);
        const int32_t above = (int32_t)r->rows.weights[2 * y];
        const int32_t below = (int32_t)r->rows.weights[2 * y + 1];
        if (y == 0 || row != r->rows.first[y - 1]) {
            stretch_row(&r->columns, source + row * WIDTH, upper);
            stretch_row(&r->columns, source + next * WIDTH, lower);
        }
        for (int x = 0; x < r->columns.size; x++)
            *target++ = (uint8_t)(((above * upper[x] >> 16) + (below * lower[x] >> 16) + 2) >> 2);
    }
}

/* ---- Shrinking by other factors. The order of the float sums is part of the result. ---- */

static void weigh_areas(axis *a, int source_size) {
    const double scale = 1 / ((double)a->size / source_size);
    int count = 0;
    for (int i = 0; i < a->size; i++) {
        const double from = i * scale, to = from + scale, span = fmin(scale, source_size - from);
        const int high = (int)fmin(floor(to), source_size - 1), low = (int)fmin(ceil(from), high);
        a->first[i] = (uint8_t)(low - (low - from > 1e-3));
        if (a->first[i] < low)
            a->weights[count++] = (float)((low - from) / span);
        for (int pixel = low; pixel < high; pixel++)
            a->weights[count++] = (float)(1 / span);
        if (to - high > 1e-3)
            a->weights[count++] = (float)(fmin(fmin(to - high, 1), span) / span);
        a->start[i + 1] = (uint16_t)count;
    }
}

/* Returns the taps that each pixel then has, the spare ones with no weight; 0 if they do not fit.
 */
static int group_taps(resizer *r) {
    const axis *a = &r->columns;
    int most = 3;
    for (int x = 0; x < a->size; x++) {
        tap_group *group = &r->groups[x / LANES];
        const int lane = x % LANES, taps = a->start[x + 1] - a->start[x];
        group->base = a->first[x - lane];
        const int word = (a->first[x & ~3] - group->base) / 4;
        const int byte = a->first[x] - group->base - 4 * word;
        if (taps > QUICK_TAPS || word + 4 > LANES || byte + taps > 16)
            return 0;
        most = taps > most ? taps : most;
        for (int i = 0; i < 4; i++)
            group->words[(lane & ~3) + i] = (uint32_t)(word + i);
        for (int tap = 0; tap < taps; tap++) {
            group->weights[tap][lane] = a->weights[a->start[x] + tap];
            group->picks[tap][lane] = 0x80808000u | (uint32_t)(byte + tap);
        }
    }
    return most;
}

/* Writes whole groups of LANES. */
typedef void row_shrinker(const resizer *r, const uint8_t *row, float *out, int width, int taps);

static inline void shrink_row(const resizer *r, const uint8_t *row, float *out, int width,
                              int taps) {
    const axis *a = &r->columns;
    (void)taps;
    for (int x = 0; x < width; x++) {
        const uint8_t *pixel = row + a->first[x];
        float sum = 0;
        for (int tap = a->start[x]; tap < a->start[x + 1]; tap++)
            sum += a->weights[tap] * *pixel++;
        out[x] = sum;
    }
}

#if defined(__x86_64__)

ES_TARGET_AVX2 static inline void shrink_row_avx2(const resizer *r, const uint8_t *row, float *out,
                                                  int width, int taps) {
    for (int x = 0; x < width; x += 8) {
        const tap_group *group = &r->groups[x / LANES];
        const uint8_t *base = row + group->base;
        const int lane = x % LANES;
        __m256i bytes = _mm256_loadu2_m128i((const void *)(base + 4 * group->words[lane + 4]),
                                            (const void *)(base + 4 * group->words[lane]));
        __m256 sum = _mm256_setzero_ps();
        for (int tap = 0; tap < taps; tap++) {
            __m256i picks = _mm256_load_si256((const void *)&group->picks[tap][lane]);
            __m256 part = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, picks)) *
                          _mm256_load_ps(&group->weights[tap][lane]);
            if (tap)
                part += sum;
            sum = part;
        }
        _mm256_store_ps(out + x, sum);
    }
}

ES_TARGET_AVX512 static inline void shrink_row_avx512(const resizer *r, const uint8_t *row,
                                                      float *out, int width, int taps) {
    for (int x = 0; x < width; x += LANES) {
        const tap_group *group = &r->groups[x / LANES];
        __m512i bytes = _mm512_permutexvar_epi32(_mm512_load_si512(group->words),
                                                 _mm512_loadu_si512(row + group->base));
        __m512 sum = _mm512_setzero_ps();
        for (int tap = 0; tap < taps; tap++) {
            __m512i picks = _mm512_load_si512(group->picks[tap]);
            __m512 part = _mm512_cvtepi32_ps(_mm512_shuffle_epi8(bytes, picks)) *
                          _mm512_load_ps(group->weights[tap]);
            if (tap)
                part += sum;
            sum = part;
        }
        _mm512_store_ps(out + x, sum);
    }
}

#else
#define shrink_row_avx2 shrink_row
#define shrink_row_avx512 shrink_row
#endif

ES_INLINE bool rows_differ(const uint8_t *a, const uint8_t *b) {
    typedef uint64_t chunk __attribute__((vector_size(32), aligned(1), may_alias));
    chunk differences = {0};
    for (int i = 0; i < WIDTH / 32; i++)
        differences |= ((const chunk *)a)[i] ^ ((const chunk *)b)[i];
    return differences[0] | differences[1] | differences[2] | differences[3];
}

/* Most rows of a screen repeat the one above, and are not shrunk again. */
ES_INLINE void shrink(const resizer *r, const uint8_t *source, uint8_t *target,
                      row_shrinker *shrink_one, int width, int taps) {
    const int padded = (width + 31) & ~31;
    _Alignas(64) float shrunk[WIDTH] = {0}, sums[WIDTH] = {0};
    _Alignas(64) uint8_t bytes[WIDTH];
    const uint8_t *held = source;
    shrink_one(r, held, shrunk, width, taps);
    for (int y = 0; y < r->rows.size; y++, target += width) {
        const uint8_t *row = source + r->rows.first[y] * WIDTH;
        const int first = r->rows.start[y];
        for (int tap = first; tap < r->rows.start[y + 1]; tap++, row += WIDTH) {
            if (row != held && rows_differ(row, held))
                shrink_one(r, row, shrunk, width, taps);
            held = row;
            for (int x = 0; x < padded; x++)
                sums[x] = (tap > first ? sums[x] : 0) + r->rows.weights[tap] * shrunk[x];
        }
        for (int x = 0; x < padded; x++)
            bytes[x] = round_to_byte(sums[x]);
        memcpy(target, bytes, (size_t)width);
    }
}

/* Nearly everybody asks for 84 columns, and a constant lets the loops unroll. */
#define SHRINKER(name, attributes, shrink_one)                                                     \
    attributes __attribute__((flatten)) static void name(const resizer *r, const uint8_t *source,  \
                                                         uint8_t *target) {                        \
        if (r->columns.size == 84 && r->taps == 3)                                                 \
            shrink(r, source, target, shrink_one, 84, 3);                                          \
        else                                                                                       \
            shrink(r, source, target, shrink_one, r->columns.size, r->taps);                       \
    }

SHRINKER(shrink_baseline, , shrink_row)
SHRINKER(shrink_avx2, ES_TARGET_AVX2, shrink_row_avx2)
SHRINKER(shrink_avx512, ES_TARGET_AVX512, shrink_row_avx512)

static bool divides(int size, int source_size) {
    double scale = 1 / ((double)size / source_size);
    return fabs(scale - round(scale)) < DBL_EPSILON;
}

void resizer_prepare(resizer *r, int source_height, int height, int width, es_width vector_width) {
    r->source_height = source_height;
    r->rows.size = height;
    r->columns.size = width;
    if (height == source_height && width == WIDTH) {
        r->run = copy;
    } else if (height > source_height || width > WIDTH) {
        weigh_pairs(&r->rows, source_height, false);
        weigh_pairs(&r->columns, WIDTH, true);
        r->run = enlarge;
    } else if (divides(height, source_height) && divides(width, WIDTH)) {
        r->run = average_blocks;
    } else {
        weigh_areas(&r->rows, source_height);
        weigh_areas(&r->columns, WIDTH);
        r->taps = group_taps(r);
        r->run = !r->taps || vector_width == ES_BASELINE ? shrink_baseline
                 : vector_width == ES_AVX2               ? shrink_avx2
                                                         : shrink_avx512;
    }
}
