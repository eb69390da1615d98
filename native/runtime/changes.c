#include "changes.h"

#include <stdbool.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { WORD = 8, BLOCK = 8 * WORD, GROUP = 8 * BLOCK };

static size_t flag_bytes(es_pictures shape) { return shape.frames > 1 ? shape.envs : 0; }
static size_t groups_per_frame(es_pictures shape) {
    return (shape.frame_bytes + GROUP - 1) / GROUP;
}
static size_t groups(es_pictures shape) {
    return shape.envs * shape.frames * groups_per_frame(shape);
}

size_t es_marks_bytes(es_pictures shape) { return flag_bytes(shape) + (1 + 8) * groups(shape); }

static uint64_t word_at(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, WORD);
    return word;
}

static size_t count_bits(const uint8_t *bytes, size_t size) {
    size_t count = 0, at = 0;
    for (; at + WORD <= size; at += WORD)
        count += (size_t)__builtin_popcountll(word_at(bytes + at));
    for (; at < size; at++)
        count += (size_t)__builtin_popcount(bytes[at]);
    return count;
}

/* A frame's last word may be short. */
static void copy_word(void *to, const void *from, size_t bytes_left) {
    if (bytes_left >= WORD)
        memcpy(to, from, WORD);
    else
        memcpy(to, from, bytes_left);
}

/* The next bytes of parts 2 and 3. */
typedef struct cursor {
    const uint8_t *group, *block;
} cursor;

static cursor first_marks(es_pictures shape, const uint8_t *encoding) {
    return (cursor){encoding + flag_bytes(shape), encoding + flag_bytes(shape) + groups(shape)};
}

/* With `at` the offset of each word of the next frame that changed. */
#define EACH_CHANGE(at, marked, size)                                                              \
    for (size_t start = 0, at; start < (size); start += GROUP)                                     \
        for (unsigned blocks = *(marked).group++; blocks; blocks &= blocks - 1)                    \
            for (unsigned words = *(marked).block++;                                               \
                 words && (at = start + BLOCK * lowest(blocks) + WORD * lowest(words), true);      \
                 words &= words - 1)

static size_t lowest(unsigned bits) { return (size_t)__builtin_ctz(bits); }

static void move_down(es_pictures shape, uint8_t *stack) {
    memmove(stack, stack + shape.frame_bytes, (shape.frames - 1) * shape.frame_bytes);
}

/* Of at most one block. */
static uint8_t mark_words(const uint8_t *now, const uint8_t *before, size_t size) {
    unsigned mark = 0, word = 0;
    for (; size >= WORD; size -= WORD, now += WORD, before += WORD)
        mark |= (unsigned)(word_at(now) != word_at(before)) << word++;
    return (uint8_t)(mark | (unsigned)(size && memcmp(now, before, size)) << word);
}

#ifdef __x86_64__
ES_TARGET_AVX512 static void mark_blocks_avx512(const uint8_t *now, const uint8_t *before,
                                                size_t count, uint8_t *marks) {
    for (size_t i = 0; i < count; i++, now += BLOCK, before += BLOCK)
        marks[i] = _mm512_cmpneq_epi64_mask(_mm512_loadu_si512(now), _mm512_loadu_si512(before));
}

ES_TARGET_AVX2 static int four_equal(const void *now, const void *before) {
    const __m256i equal = _mm256_cmpeq_epi64(_mm256_loadu_si256(now), _mm256_loadu_si256(before));
    return _mm256_movemask_pd(_mm256_castsi256_pd(equal));
}

ES_TARGET_AVX2 static void mark_blocks_avx2(const uint8_t *now, const uint8_t *before, size_t count,
                                            uint8_t *marks) {
    for (size_t i = 0; i < count; i++, now += BLOCK, before += BLOCK)
        marks[i] = (uint8_t)~(four_equal(now, before) | four_equal(now + 32, before + 32) << 4);
}
#endif

static void mark_frame(es_width width, const uint8_t *now, const uint8_t *before, size_t size,
                       uint8_t *marks) {
    size_t block = 0;
#ifdef __x86_64__
    if (width == ES_AVX512)
        mark_blocks_avx512(now, before, block = size / BLOCK, marks);
    else if (width == ES_AVX2)
        mark_blocks_avx2(now, before, block = size / BLOCK, marks);
#else
    (void)width;
#endif
    for (size_t at = block * BLOCK; at < size; at += BLOCK)
        marks[block++] = mark_words(now + at, before + at, size - at < BLOCK ? size - at : BLOCK);
}

/* A bit for each of a group's marks that is not zero. */
static uint8_t mark_group(const uint8_t *marks) {
    const uint64_t low = UINT64_C(0x7f7f7f7f7f7f7f7f), eight = word_at(marks);
    const uint64_t tops = (((eight & low) + low) | eight) & ~low;
    return (uint8_t)((tops >> 7) * UINT64_C(0x0102040810204080) >> 56);
}

size_t es_find_changes(es_width width, es_pictures shape, const uint8_t *now, uint8_t *before,
                       uint8_t *marks) {
    const size_t size = shape.frame_bytes, older = shape.frames - 1;
    const size_t marks_per_frame = 8 * groups_per_frame(shape), group_count = groups(shape);
    uint8_t *const of_groups = marks + flag_bytes(shape), *const of_blocks =
                                                              of_groups + group_count;
    uint8_t *mark = of_blocks;
    for (size_t env = 0; env < shape.envs; env++) {
        const bool moved = older && (marks[env] = !memcmp(now, before + size, older * size));
        if (moved)
            move_down(shape, before);
        for (size_t frame = 0; frame <= older; frame++) {
            memset(mark, 0, marks_per_frame);
            if (!moved || frame == older)
                mark_frame(width, now, before, size, mark);
            now += size, before += size, mark += marks_per_frame;
        }
    }
    for (size_t group = 0; group < group_count; group++)
        of_groups[group] = mark_group(of_blocks + 8 * group);
    size_t changed = 0; /* The blocks' marks close ranks. */
    for (size_t group = 0; group < group_count; group++)
        for (unsigned blocks = of_groups[group]; blocks; blocks &= blocks - 1)
            of_blocks[changed++] = of_blocks[8 * group + lowest(blocks)];
    return flag_bytes(shape) + group_count + changed + WORD * count_bits(of_blocks, changed);
}

void es_write_changes(es_pictures shape, const uint8_t *now, uint8_t *before, const uint8_t *marks,
                      uint8_t *out) {
    const size_t size = shape.frame_bytes;
    cursor marked = first_marks(shape, marks);
    const size_t mark_bytes =
        (size_t)(marked.block - marks) + count_bits(marked.group, groups(shape));
    memcpy(out, marks, mark_bytes);
    out += mark_bytes;
    for (size_t frame = 0; frame < shape.envs * shape.frames; frame++, now += size, before += size)
        EACH_CHANGE (at, marked, size) {
            uint8_t word[WORD] = {0};
            copy_word(word, now + at, size - at);
            copy_word(before + at, word, size - at);
            memcpy(out, word, WORD);
            out += WORD;
        }
}

size_t es_measure_changes(es_pictures shape, const uint8_t *data, size_t size) {
    const size_t fixed = flag_bytes(shape) + groups(shape);
    if (fixed > size)
        return fixed;
    const size_t blocks = count_bits(data + flag_bytes(shape), groups(shape));
    return fixed + blocks + (fixed + blocks > size ? 0 : WORD * count_bits(data + fixed, blocks));
}

void es_apply_changes(es_pictures shape, const uint8_t *data, uint8_t *pictures) {
    const size_t size = shape.frame_bytes;
    cursor marked = first_marks(shape, data);
    const uint8_t *next = marked.block + count_bits(marked.group, groups(shape));
    for (size_t env = 0; env < shape.envs; env++) {
        if (shape.frames > 1 && data[env])
            move_down(shape, pictures);
        for (size_t frame = 0; frame < shape.frames; frame++, pictures += size)
            EACH_CHANGE (at, marked, size) {
                if (at < size) /* The sender could mark a word of the padding. */
                    copy_word(pictures + at, next, size - at);
                next += WORD;
            }
    }
}
