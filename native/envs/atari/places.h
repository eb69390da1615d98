/* How cpu_run_common runs an instruction, for each place of its operand.
 *
 * Each function is inlined with a constant operation. One that meets anything unusual changes
 * nothing and returns DECLINED, and cpu_step then runs the instruction. */
#ifndef ATARI_PLACES_H
#define ATARI_PLACES_H

#include "dpc.h"
#include "program.h"
#include "tia.h"

#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* Set in the time when a run of instructions might pass the frame's limit. */
enum { NEAR_LIMIT = CYCLE / 2 };
enum { PLA_OPCODE = 0x68 };

typedef enum outcome { DONE, JUMPED, DECLINED } outcome;

/* What lives in the processor's registers. */
typedef struct core {
    board *b;
    const instruction *at;
    uint64_t time;
    event *next_event, last_access;
    registers r;
} core;

ES_INLINE uint64_t time_after(const core *c, operation op, addressing mode) {
    return c->time + (uint64_t)opcode_cycles((opcode){op, mode}) * CYCLE + 1;
}

ES_INLINE outcome finish(core *c, operation op, addressing mode) {
    c->time = time_after(c, op, mode);
    c->at += opcode_length((opcode){op, mode});
    return DONE;
}

ES_INLINE bool is_decimal(const core *c, operation op) {
    return (op == ADC || op == SBC) && RARELY(c->b->m.cpu.decimal);
}

ES_INLINE outcome use(core *c, operation op, addressing mode, uint32_t value) {
    alu_read(&c->r, &c->b->m.cpu, op, value);
    return finish(c, op, mode);
}

ES_INLINE outcome on_byte(core *c, operation op, addressing mode, uint8_t *byte) {
    if (op < STA)
        return use(c, op, mode, *byte);
    if (op < ASL)
        *byte = (uint8_t)alu_stored(&c->r, op);
    else
        *byte = (uint8_t)alu_modify(&c->r, op, *byte);
    return finish(c, op, mode);
}

ES_INLINE bool is_ram(uint32_t address) { return (address & 0x1280) == 0x80; }
ES_INLINE uint8_t *ram(const core *c, size_t address) { return &c->b->m.ram[address - 0x80]; }

ES_INLINE uint32_t ram_word(const core *c, size_t address) {
    uint16_t word;
    memcpy(&word, ram(c, address), 2);
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word : __builtin_bswap16(word);
}

ES_INLINE void cross_page(core *c, operation op, uint32_t base, uint32_t address) {
    if (op < STA)
        c->time += ((base ^ address) & 0x100) * (CYCLE / 0x100);
}

ES_INLINE outcome in_ram(core *c, operation op, addressing mode, uint32_t base, uint32_t index) {
    uint32_t address = base + index;
    if (mode < IZX) {
        address = (uint8_t)address;
        return RARELY(address < 0x80) ? DECLINED : on_byte(c, op, mode, ram(c, address));
    }
    if (RARELY(!is_ram(address)))
        return DECLINED;
    cross_page(c, op, base, address);
    return on_byte(c, op, mode, &c->b->m.ram[address % 128]);
}

ES_INLINE uint32_t offset_in(const stretch *s, uint32_t address) {
    return (address & s->bits) - s->start;
}

ES_INLINE outcome in_rom(core *c, operation op, addressing mode, uint32_t base, uint32_t index) {
    uint32_t offset = offset_in(&c->b->data, base + index);
    if (RARELY(offset >= c->b->data.size))
        return DECLINED;
    cross_page(c, op, base, base + index);
    return use(c, op, mode, c->b->first_byte[offset]);
}

/* In a Superchip's RAM. */
ES_INLINE outcome in_extra(core *c, operation op, addressing mode, uint32_t index) {
    uint32_t base = c->at->operand, offset = (base + index) % BANK - (op < STA ? 128 : 0);
    if (RARELY(offset >= 128 || c->b->cart->type == CART_DPC))
        return DECLINED;
    cross_page(c, op, base, base + index);
    return on_byte(c, op, mode, &c->b->m.cart.ram[offset]);
}

ES_INLINE outcome run_EXTRA(core *c, operation op) {
    if (c->b->cart->type != CART_DPC)
        return in_extra(c, op, ABS, 0);
    dpc *chip = &c->b->m.cart.dpc;
    uint32_t address = c->at->operand % BANK, cycle = (uint32_t)(time_after(c, op, ABS) / CYCLE);
    if (op >= STA) {
        dpc_write(chip, address, (uint8_t)alu_stored(&c->r, op));
        return finish(c, op, ABS);
    }
    if (op > LDY || address >= DPC_READS_END)
        return DECLINED;
    return use(c, op, ABS, dpc_read(chip, c->b->cart->rom, address, cycle));
}

ES_INLINE outcome through_pointer(core *c, operation op, addressing mode, uint32_t at,
                                  uint32_t index) {
    uint32_t base = ram_word(c, at);
    if (op < STA && !RARELY(in_rom(c, op, mode, base, index) == DECLINED))
        return DONE;
    return in_ram(c, op, mode, base, index);
}

ES_INLINE outcome run_POINTER_X(core *c, operation op) {
    uint32_t at = (uint8_t)(c->at->operand + c->r.x);
    return at < 0x80 || at == 0xff ? DECLINED : through_pointer(c, op, IZX, at, 0);
}

/* `rest` is the event less its cycle and value. An event that does not matter is overwritten. */
ES_INLINE outcome write_tia(core *c, operation op, addressing mode, write_kind kind, uint32_t reg,
                            uint32_t rest, uint32_t value) {
    uint64_t time = time_after(c, op, mode);
    if (RARELY(time >= c->b->last_time))
        return DECLINED;
    event e = ((uint32_t)time & -(uint32_t)CYCLE) | rest | value;
    c->last_access = e;
    if (kind != WRITE_WSYNC)
        *c->next_event = e;
    c->next_event += tia_note_write(c->b->written, kind, reg, value);
    finish(c, op, mode);
    if (kind == WRITE_WSYNC)
        c->time += tia_wait((uint32_t)time / CYCLE) * CYCLE;
    return DONE;
}

ES_INLINE outcome write_named(core *c, operation op, write_kind kind, uint32_t reg, uint32_t bits) {
    return write_tia(c, op, ZP, kind, reg, make_event(0, reg, 0), alu_stored(&c->r, op) & bits);
}

ES_INLINE outcome write_decoded(core *c, operation op, write_kind kind) {
    return write_tia(c, op, ZP, kind, c->at->operand, c->at->detail,
                     alu_stored(&c->r, op) & c->at->bits);
}

/* To an address that is known only now. */
ES_INLINE outcome write_low(core *c, operation op, addressing mode, uint32_t address,
                            uint32_t value) {
    if (is_ram(address)) {
        c->b->m.ram[address % 128] = (uint8_t)value;
        return finish(c, op, mode);
    }
    uint32_t reg = address % TIA_ADDRESSES;
    tia_write_rule rule = tia_write_rules[reg];
    if (RARELY(address & 0x1080 || rule.kind == WRITE_TIMING))
        return DECLINED;
    return write_tia(c, op, mode, rule.kind, reg, make_event(0, reg, 0), value & rule.bits);
}

ES_INLINE bool is_input(uint32_t address) { return (address & 0x1088) == FIRST_INPUT; }

/* The bits that the TIA does not drive repeat the last byte on the bus. */
ES_INLINE outcome read_input(core *c, operation op, addressing mode, uint32_t address,
                             uint32_t bus) {
    uint64_t time = time_after(c, op, mode);
    if (RARELY(time >= c->b->last_time))
        return DECLINED;
    c->last_access = (uint32_t)time & -(uint32_t)CYCLE;
    bool high = (int64_t)(time / CYCLE) > c->b->high_after[address % 8];
    alu_read(&c->r, &c->b->m.cpu, op == PLA ? LDA : op, (uint32_t)high << 7 | (bus & 0x3f));
    return finish(c, op, mode);
}

ES_INLINE outcome run_TIA_X(core *c, operation op) {
    uint32_t address = (uint8_t)(c->at->operand + c->r.x);
    if (op >= STA)
        return write_low(c, op, ZPX, address, alu_stored(&c->r, op));
    if (is_input(address))
        return read_input(c, op, ZPX, address, c->at->operand);
    return in_ram(c, op, ZPX, address, 0);
}

/* The base is on the zero page, below the RAM. */
ES_INLINE outcome run_TIA_ABY(core *c, operation op) {
    uint32_t address = c->at->operand + c->r.y;
    if (op >= STA)
        return write_low(c, op, ABY, address, alu_stored(&c->r, op));
    if (address < 0x80 && is_input(address))
        return read_input(c, op, ABY, address, 0);
    return in_ram(c, op, ABY, c->at->operand, c->r.y);
}

ES_INLINE outcome run_RIOT(core *c, operation op) {
    riot *chip = &c->b->m.riot;
    uint32_t cycle = (uint32_t)(time_after(c, op, ABS) / CYCLE);
    if (op < STA)
        return use(c, op, ABS, riot_read(chip, c->at->operand, cycle));
    riot_write(chip, c->at->operand, (uint8_t)alu_stored(&c->r, op), cycle);
    return finish(c, op, ABS);
}

/* Passes over rounds of a loop, short of the frame's limit; returns how many. */
ES_INLINE uint32_t skip_rounds(core *c, uint32_t rounds) {
    uint32_t each = c->at->detail % CYCLE, count = (uint32_t)(c->time % CYCLE);
    if (RARELY(count + rounds * each >= NEAR_LIMIT))
        rounds = count < NEAR_LIMIT ? (NEAR_LIMIT - 1 - count) / each : 0;
    c->time += (uint64_t)rounds * c->at->detail;
    return rounds;
}

ES_INLINE outcome run_TIMER_LOOP(core *c, operation op) {
    const riot *chip = &c->b->m.riot;
    uint32_t elapsed = riot_elapsed(chip, (uint32_t)(time_after(c, op, ABS) / CYCLE));
    uint32_t value = chip->start - 1u - (elapsed >> chip->shift), period = c->at->detail / CYCLE;
    if (!chip->offset && elapsed < riot_duration(chip) && value >= c->at->lowest &&
        value <= c->at->highest) {
        uint32_t until = (uint32_t)(chip->start - c->at->lowest) << chip->shift;
        skip_rounds(c, (until - elapsed + period - 1) / period);
    }
    return run_RIOT(c, op);
}

ES_INLINE outcome run_NONE(core *c, operation op) {
    alu_implied(&c->r, &c->b->m.cpu, op);
    return finish(c, op, IMP);
}

/* BPL goes round on results 0 to 127, and BNE on 1 to 255. */
ES_INLINE outcome run_COUNT_LOOP(core *c, operation op) {
    uint32_t *counter = op == DEX ? &c->r.x : &c->r.y, first = (uint8_t)(*counter - 1);
    uint32_t rounds = c->at->lowest ? first : first < 0x80 ? first + 1 : 0;
    *counter = (uint8_t)(*counter - skip_rounds(c, rounds));
    return run_NONE(c, op);
}

ES_INLINE outcome run_DIVIDE_LOOP(core *c, operation op) {
    if (c->r.carry)
        c->r.a -= skip_rounds(c, c->r.a / c->at->operand) * c->at->operand;
    return use(c, op, IMM, c->at->operand);
}

ES_INLINE outcome run_BRANCH(core *c, operation op) {
    if (!alu_branches(&c->r, &c->b->m.cpu, op))
        return finish(c, op, REL);
    c->time += c->at->detail;
    c->at = (const instruction *)((const char *)c->at + c->at->distance);
    return JUMPED;
}

ES_INLINE uint32_t program_counter(const core *c) {
    return c->b->first_pc + (uint32_t)(c->at - c->b->first_instruction);
}

ES_INLINE bool can_jump(const core *c, uint32_t pc) {
    return offset_in(&c->b->code, pc) < c->b->code.size;
}

ES_INLINE outcome jump(core *c, operation op, addressing mode, uint32_t pc) {
    uint32_t offset = offset_in(&c->b->code, pc);
    c->time = time_after(c, op, mode);
    c->at = c->b->first_instruction + offset;
    c->b->first_pc = pc - offset;
    return JUMPED;
}

ES_INLINE outcome run_JUMP(core *c, operation op) {
    uint32_t target = c->at->operand, top = c->b->m.cpu.stack;
    if (RARELY(!can_jump(c, target) || (op == JSR && top <= 0x80)))
        return DECLINED;
    if (op == JSR) {
        uint32_t last_byte = program_counter(c) + 2;
        *ram(c, top) = (uint8_t)(last_byte >> 8);
        *ram(c, top - 1) = (uint8_t)last_byte;
        c->b->m.cpu.stack = (uint8_t)(top - 2);
    }
    return jump(c, op, ABS, target);
}

ES_INLINE outcome run_VECTOR(core *c, operation op) {
    uint32_t target = ram_word(c, c->at->operand);
    return RARELY(!can_jump(c, target)) ? DECLINED : jump(c, op, IND, target);
}

ES_INLINE outcome run_STACK(core *c, operation op) {
    control *cpu = &c->b->m.cpu;
    const uint32_t top = cpu->stack;
    if (op == PHA || op == PHP) {
        outcome result = write_low(c, op, IMP, top, op == PHA ? c->r.a : alu_status(&c->r, cpu));
        cpu->stack = (uint8_t)(top - (result == DONE));
        return result;
    }
    if (op == PLA && top < 0x7f && is_input(top + 1)) { /* Kernels pull to move the stack back. */
        outcome result = read_input(c, op, IMP, top + 1, PLA_OPCODE);
        cpu->stack = (uint8_t)(top + (result == DONE));
        return result;
    }
    if (RARELY(top < 0x80 || top + (op == RTS) >= 0xff))
        return DECLINED;
    if (op == RTS) {
        uint32_t last_byte = ram_word(c, top + 1);
        if (RARELY(offset_in(&c->b->data, last_byte) >= c->b->data.size ||
                   !can_jump(c, last_byte + 1)))
            return DECLINED;
        cpu->stack = (uint8_t)(top + 2);
        return jump(c, op, IMP, last_byte + 1);
    }
    cpu->stack = (uint8_t)(top + 1);
    if (op == PLA)
        alu_read(&c->r, cpu, LDA, *ram(c, top + 1));
    else
        alu_set_status(&c->r, cpu, *ram(c, top + 1));
    return finish(c, op, IMP);
}

#define PLACE(name, how)                                                                           \
    ES_INLINE outcome run_##name(core *c, operation op) { return how; }

PLACE(VALUE, use(c, op, IMM, c->at->operand))
PLACE(RAM, on_byte(c, op, ZP, ram(c, c->at->operand)))
PLACE(RAM_X, in_ram(c, op, ZPX, c->at->operand, c->r.x))
PLACE(RAM_Y, in_ram(c, op, ZPY, c->at->operand, c->r.y))
PLACE(RAM_ABS, in_ram(c, op, ABS, c->at->operand, 0))
PLACE(RAM_ABX, in_ram(c, op, ABX, c->at->operand, c->r.x))
PLACE(RAM_ABY, in_ram(c, op, ABY, c->at->operand, c->r.y))
PLACE(ROM, in_rom(c, op, ABS, c->at->operand, 0))
PLACE(ROM_X, in_rom(c, op, ABX, c->at->operand, c->r.x))
PLACE(ROM_Y, in_rom(c, op, ABY, c->at->operand, c->r.y))
PLACE(EXTRA_X, in_extra(c, op, ABX, c->r.x))
PLACE(EXTRA_Y, in_extra(c, op, ABY, c->r.y))
PLACE(POINTER, through_pointer(c, op, IZY, c->at->operand, c->r.y))
PLACE(INPUT, read_input(c, op, ZP, c->at->operand, c->at->operand))
PLACE(LEVEL, write_decoded(c, op, WRITE_LEVEL))
PLACE(STROBE, write_decoded(c, op, WRITE_STROBE))
PLACE(PLAYER0, write_named(c, op, WRITE_GRP0, GRP0, 0xff))
PLACE(PLAYER1, write_named(c, op, WRITE_GRP1, GRP1, 0xff))
PLACE(CLEAR, write_named(c, op, WRITE_HMCLR, HMCLR, 0))
PLACE(WAIT, write_named(c, op, WRITE_WSYNC, WSYNC, 0))
PLACE(TIA_ABS, write_low(c, op, ABS, c->at->operand, alu_stored(&c->r, op)))

#endif
