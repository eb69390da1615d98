/* The DPC of Pitfall II: eight data fetchers, three of which make music, and a random byte. */
#ifndef ATARI_DPC_H
#define ATARI_DPC_H

#include "cartridge.h"

enum { DPC_GRAPHICS = 2 * BANK, DPC_COUNTER_MASK = 2047, DPC_FIRST_VOICE = 5 };
enum { DPC_RANDOM_END = 4, DPC_MUSIC_END = 8, DPC_READS_END = 0x40, DPC_WRITES_END = 0x80 };

ES_INLINE void dpc_step_random(dpc *chip) {
    uint32_t old = chip->random;
    chip->random = (uint8_t)(old << 1 | (~(old >> 3 ^ old >> 4 ^ old >> 5 ^ old >> 7) & 1));
}

ES_INLINE uint8_t dpc_music(dpc *chip, uint32_t cycle) {
    double ticks = 15750.0 * (cycle - chip->music_cycle) / 1193191.66666667 + chip->music_fraction;
    int32_t whole = (int32_t)ticks;
    chip->music_cycle = cycle;
    chip->music_fraction = ticks - whole;
    uint8_t volume = 0;
    for (int voice = DPC_FIRST_VOICE; voice < 8; voice++) {
        fetcher *f = &chip->fetchers[voice];
        if (!f->music)
            continue;
        if (whole > 0) {
            int32_t low = (f->counter & 0xff) - (whole <= f->top ? whole : whole % (f->top + 1));
            low = !f->top ? 0 : low < 0 ? low + f->top + 1 : low;
            f->counter = (uint16_t)((f->counter & 0x700) | low);
            f->flag = low <= f->bottom ? 0 : low <= f->top ? 0xff : f->flag;
        }
        volume += f->flag ? voice - 1 : 0;
    }
    return volume;
}

/* `address` is below DPC_READS_END. */
ES_INLINE uint8_t dpc_read(dpc *chip, const uint8_t *rom, uint32_t address, uint32_t cycle) {
    fetcher *f = &chip->fetchers[address % 8];
    dpc_step_random(chip);
    uint8_t low = (uint8_t)f->counter, value = 0;
    f->flag = low == f->top ? 0xff : low == f->bottom ? 0 : f->flag;
    if (address < DPC_MUSIC_END)
        value = address < DPC_RANDOM_END ? chip->random : dpc_music(chip, cycle);
    else if (address < 0x18)
        value = rom[DPC_GRAPHICS + (~f->counter & DPC_COUNTER_MASK)] &
                (address < 0x10 ? 0xff : f->flag);
    else if (address >= 0x38)
        value = f->flag;
    if (!f->music)
        f->counter = (f->counter - 1) & DPC_COUNTER_MASK;
    return value;
}

ES_INLINE void dpc_write(dpc *chip, uint32_t address, uint8_t value) {
    fetcher *f = &chip->fetchers[address % 8];
    dpc_step_random(chip);
    switch (address & ~7u) {
    case 0x40:
        f->top = value;
        f->flag = 0;
        break;
    case 0x48:
        f->bottom = value;
        break;
    case 0x50:
        f->counter = (f->counter & 0x700) | (f->music ? f->top : value);
        break;
    case 0x58:
        f->counter = (uint16_t)((value & 7) << 8 | (f->counter & 0xff));
        f->music = address % 8 >= DPC_FIRST_VOICE && value & 0x10;
        break;
    case 0x70:
        chip->random = 1;
    }
}

#endif
