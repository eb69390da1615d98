/* The words in which the games' rules speak of the machine `m`. */
#ifndef ATARI_NOTATION_H
#define ATARI_NOTATION_H

#include "machine.h"

#define R(i) (m->ram[i])
#define LO(i) (R(i) & 15)
#define HI(i) (R(i) >> 4)
#define SIGNED(i) ((int8_t)R(i))
#define EXTRA(i) (m->cart.ram[i])

/* A number from some bytes, lowest first: BCD has two digits in each, and the others have one. */
#define BCD(...) NUMBER(from_bcd, 100, __VA_ARGS__)
#define DIGITS(...) NUMBER(whole_byte, 10, __VA_ARGS__)
#define NIBBLES(...) NUMBER(nibble_digit, 10, __VA_ARGS__)
#define GLYPHS(...) NUMBER(glyph_digit, 10, __VA_ARGS__)
#define STRICT_GLYPHS(...) NUMBER(strict_glyph_digit, 10, __VA_ARGS__)
#define NUMBER(decode, base, ...)                                                                  \
    number_in(m->ram, decode, base, (const uint8_t[]){__VA_ARGS__},                                \
              sizeof (const uint8_t[]){__VA_ARGS__})

static inline int32_t whole_byte(uint32_t byte) { return (int32_t)byte; }
static inline int32_t nibble_digit(uint32_t byte) { return byte % 16 == 10 ? 0 : byte % 16; }
/* The byte points to the digit's picture, of eight bytes. */
static inline int32_t glyph_digit(uint32_t byte) { return byte == 0x80 ? 0 : byte / 8; }
static inline int32_t strict_glyph_digit(uint32_t byte) {
    return byte % 8 || byte > 72 ? 0 : byte / 8;
}

static inline int32_t number_in(const uint8_t *ram, int32_t (*decode)(uint32_t), int32_t base,
                                const uint8_t *places, size_t count) {
    int32_t number = 0;
    while (count--)
        number = number * base + decode(ram[places[count]]);
    return number;
}

#endif
