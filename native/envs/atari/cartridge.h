/* Cartridges: the ROM, bank switching, Superchip RAM and Pitfall II's DPC. */
#ifndef ATARI_CARTRIDGE_H
#define ATARI_CARTRIDGE_H

#include "envserver.h"
#include "twister.h"

enum { SLICE = 1024, BANK = 4096, MAX_ROM = 4 * BANK };

typedef enum cartridge_type {
    CART_4K,
    CART_2K,
    CART_F8,
    CART_F6,
    CART_F8SC,
    CART_F6SC,
    CART_E0,
    CART_FE,
    CART_DPC,
    CART_TYPES
} cartridge_type;

/* What never changes. */
typedef struct cartridge {
    cartridge_type type;
    uint32_t program_size; /* A 2K ROM is held twice. */
    /* Within a bank, reading from plain_start up to plain_end gives ROM and has no effect. */
    uint32_t plain_start, plain_end;
    uint8_t rom[MAX_ROM];
} cartridge;

typedef struct fetcher {
    uint16_t counter;
    uint8_t top, bottom, flag, music;
} fetcher;

typedef struct dpc {
    double music_fraction;
    uint32_t music_cycle; /* Of the last update. */
    uint8_t random, unused[3];
    fetcher fetchers[8];
} dpc;

typedef struct cartridge_state {
    uint8_t slices[4]; /* Which 1K of the ROM each quarter of the address space shows. */
    uint8_t unused[4];
    dpc dpc;
    uint8_t ram[128];
} cartridge_state;

/* False if the size is wrong for the type. */
bool cartridge_insert(cartridge *cart, cartridge_type type, const uint8_t *rom, size_t size);
void cartridge_reset(const cartridge *cart, cartridge_state *state, twister *random);
uint8_t cartridge_read(const cartridge *cart, cartridge_state *state, uint32_t address,
                       uint32_t cycle);
void cartridge_write(const cartridge *cart, cartridge_state *state, uint32_t address,
                     uint8_t value);

/* Where in the ROM the CPU's 16-bit address leads. */
ES_INLINE uint32_t cartridge_offset(const cartridge *cart, const cartridge_state *state,
                                    uint32_t address) {
    if (cart->type == CART_FE)
        return (address & 0x2000 ? 0 : BANK) + address % BANK;
    return state->slices[address / SLICE % 4] * (uint32_t)SLICE + address % SLICE;
}

#endif
