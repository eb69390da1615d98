#include "cartridge.h"

#include <string.h>

#include "dpc.h"

enum { SUPERCHIP_READS = 0x80, SUPERCHIP_END = 0x100, DPC_TOP = 0xfc0 };

static const struct layout {
    uint16_t file_size, program_size, plain_start, plain_end, first_hotspot, hotspots, first_bank;
} layouts[CART_TYPES] = {
    [CART_2K] = {BANK / 2, BANK, 0, BANK, 0, 0, 0},
    [CART_4K] = {BANK, BANK, 0, BANK, 0, 0, 0},
    [CART_F8] = {2 * BANK, 2 * BANK, 0, 0xff8, 0xff8, 2, 1},
    [CART_F6] = {4 * BANK, 4 * BANK, 0, 0xff6, 0xff6, 4, 0},
    [CART_F8SC] = {2 * BANK, 2 * BANK, SUPERCHIP_END, 0xff8, 0xff8, 2, 1},
    [CART_F6SC] = {4 * BANK, 4 * BANK, SUPERCHIP_END, 0xff6, 0xff6, 4, 0},
    [CART_E0] = {2 * BANK, 2 * BANK, 0, 0xfe0, 0xfe0, 24, 1},
    [CART_FE] = {2 * BANK, 2 * BANK, 0, BANK, 0, 0, 0},
    [CART_DPC] = {10495, 2 * BANK, DPC_WRITES_END, DPC_TOP, 0xff8, 2, 1},
};

static bool has_superchip(const cartridge *cart) { return cart->plain_start == SUPERCHIP_END; }

bool cartridge_insert(cartridge *cart, cartridge_type type, const uint8_t *rom, size_t size) {
    const struct layout *layout = &layouts[type];
    if (size != layout->file_size)
        return false;
    cart->type = type;
    cart->program_size = layout->program_size;
    cart->plain_start = layout->plain_start;
    cart->plain_end = layout->plain_end;
    memcpy(cart->rom, rom, size);
    if (type == CART_2K)
        memcpy(cart->rom + size, rom, size);
    return true;
}

static void select_bank(cartridge_state *state, uint32_t bank) {
    for (uint32_t quarter = 0; quarter < 4; quarter++)
        state->slices[quarter] = (uint8_t)(4 * bank + quarter);
}

void cartridge_reset(const cartridge *cart, cartridge_state *state, twister *random) {
    select_bank(state, layouts[cart->type].first_bank);
    state->dpc.music_cycle = 0;
    state->dpc.music_fraction = 0;
    for (size_t i = 0; has_superchip(cart) && i < sizeof state->ram; i++)
        state->ram[i] = (uint8_t)twister_draw(random);
}

static void touch(const cartridge *cart, cartridge_state *state, uint32_t address) {
    uint32_t hotspot = address % BANK - layouts[cart->type].first_hotspot;
    if (hotspot >= layouts[cart->type].hotspots)
        return;
    if (cart->type == CART_E0)
        state->slices[hotspot / 8] = hotspot % 8;
    else
        select_bank(state, hotspot);
}

uint8_t cartridge_read(const cartridge *cart, cartridge_state *state, uint32_t address,
                       uint32_t cycle) {
    uint32_t low = address % BANK;
    if (cart->type == CART_DPC) {
        if (low < DPC_READS_END)
            return dpc_read(&state->dpc, cart->rom, low, cycle);
        if (low < DPC_WRITES_END || low >= DPC_TOP)
            dpc_step_random(&state->dpc);
    }
    if (has_superchip(cart) && low >= SUPERCHIP_READS && low < SUPERCHIP_END)
        return state->ram[low - SUPERCHIP_READS];
    touch(cart, state, address);
    return cart->rom[cartridge_offset(cart, state, address)];
}

void cartridge_write(const cartridge *cart, cartridge_state *state, uint32_t address,
                     uint8_t value) {
    if (cart->type == CART_DPC)
        dpc_write(&state->dpc, address % BANK, value);
    if (has_superchip(cart) && address % BANK < SUPERCHIP_READS)
        state->ram[address % BANK] = value;
    touch(cart, state, address);
}
