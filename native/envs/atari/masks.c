#include "masks.h"

#include <string.h>

mask_tables tables;

static void set_pixels(mask *m, int start, int count) {
    for (int i = start; i < start + count; i++)
        (*m)[i % WIDTH / 64] |= UINT64_C(1) << i % WIDTH % 64;
}

static void fill_playfield(int reflected, int value) {
    for (int bit = 0; bit < 8; bit++) {
        const int blocks[3] = {bit - 4, 11 - bit, 12 + bit}; /* Of the left half's 20. */
        for (int pf = 0; pf < 3 && value >> bit & 1; pf++) {
            if (blocks[pf] < 0)
                continue;
            mask *m = &tables.playfield[reflected][pf][value];
            set_pixels(m, 4 * blocks[pf], 4);
            set_pixels(m, 4 * (reflected ? 39 - blocks[pf] : 20 + blocks[pf]), 4);
        }
    }
}

static void fill_player(int reflected, int value) {
    for (int size = 0; size < 3; size++)
        for (int x = 0; x < 32; x++) {
            int bit = (x >> size) % 8;
            tables.player[size][reflected][value] |= (value >> (reflected ? bit : 7 - bit) & 1u)
                                                     << x;
        }
}

static int smaller(int a, int b) { return a < b ? a : b; }

static int motion(int cycle, int nibble) {
    int pulses = nibble ^ 8;
    if (cycle <= 20)
        return 8 - smaller(pulses, (70 - 3 * cycle) / 4);
    if (cycle <= 54)
        return 0;
    return cycle <= 74 ? smaller(0, (222 - 3 * cycle) / 4 - pulses) : 8 - pulses;
}

static void fill_delays(void) {
    static const uint8_t fixed[EVENT_KINDS] = {
        [VBLANK] = 1, [NUSIZ0] = 8, [NUSIZ1] = 8, [REFP0] = 1,       [REFP1] = 1,      [RESM0] = 8,
        [RESM1] = 8,  [GRP0] = 1,   [GRP1] = 1,   [LATE_RESP0] = 11, [LATE_RESP1] = 11};
    static const uint8_t playfield[4] = {4, 5, 2, 3};
    for (int kind = 0; kind < EVENT_KINDS; kind++) {
        int reg = kind < FLUSH ? kind % TIA_ADDRESSES : kind;
        for (int phase = 0; phase < 4; phase++)
            tables.delay[phase << 8 | kind] =
                reg >= PF0 && reg <= PF2 ? playfield[phase] : fixed[reg];
    }
}

__attribute__((constructor)) static void fill_tables(void) {
    for (int x = 0; x < WIDTH; x++)
        set_pixels(&tables.from[x], x, WIDTH - x);
    for (int size = 0; size < 6; size++)
        for (int x = 0; x < SPAN_STARTS; x++)
            set_pixels(&tables.span[size][x], x, 1 << size);
    for (int value = 0; value < 256; value++) {
        uint8_t bytes[8];
        for (int bit = 0; bit < 8; bit++)
            bytes[bit] = value >> bit & 1 ? 0xff : 0;
        memcpy(&tables.bytes[value], bytes, 8);
        for (int reflected = 0; reflected < 2; reflected++) {
            fill_playfield(reflected, value);
            fill_player(reflected, value);
        }
    }
    for (int cycle = 0; cycle < LINE_CYCLES; cycle++)
        for (int nibble = 0; nibble < 16; nibble++)
            tables.motion[cycle][nibble] = (int8_t)motion(cycle, nibble);
    fill_delays();
}
