/* The 6507's registers, and what each instruction does to them. Both interpreters use these. */
#ifndef ATARI_ALU_H
#define ATARI_ALU_H

#include "envserver.h"
#include "opcodes.h"

/* The registers that nearly every instruction touches. */
typedef struct registers {
    uint32_t a, x, y;
    uint32_t nz; /* The last result. Z: its low byte is 0. N: bit 7 or bit 8 is set. */
    uint32_t carry;
} registers;

/* The others. */
typedef struct control {
    uint16_t pc;
    uint8_t stack, decimal, interrupt, jammed;
    uint8_t overflow; /* V is bit 7. */
    uint8_t unused;
} control;

ES_INLINE uint32_t alu_status(const registers *r, const control *c) {
    return (r->nz & 0x180 ? 0x80u : 0) | (c->overflow >> 1 & 0x40) | 0x30 | (c->decimal & 1) << 3 |
           (c->interrupt & 1) << 2 | !(uint8_t)r->nz << 1 | r->carry;
}

ES_INLINE void alu_set_status(registers *r, control *c, uint32_t status) {
    r->nz = (status & 0x80) << 1 | (~status & 2);
    r->carry = status & 1;
    c->overflow = (uint8_t)(status << 1);
    c->decimal = status >> 3 & 1;
    c->interrupt = status >> 2 & 1;
}

/* Binary addition; subtraction adds the complement. */
ES_INLINE void alu_add(registers *r, control *c, uint32_t value) {
    uint32_t sum = r->a + value + r->carry;
    c->overflow = (uint8_t)((r->a ^ sum) & (value ^ sum));
    r->carry = sum >> 8;
    r->nz = r->a = (uint8_t)sum;
}

ES_INLINE int32_t from_bcd(uint32_t byte) { return (int32_t)(byte / 16 * 10 + byte % 16); }

ES_INLINE void alu_compare(registers *r, uint32_t left, uint32_t right) {
    r->carry = left >= right;
    r->nz = (uint8_t)(left - right);
}

/* An instruction that reads `value`, outside decimal mode. */
ES_INLINE void alu_read(registers *r, control *c, operation op, uint32_t value) {
    // clang-format off
    switch (op) {
    case LDA: r->nz = r->a = value; break;
    case LDX: r->nz = r->x = value; break;
    case LDY: r->nz = r->y = value; break;
    case LAX: r->nz = r->a = r->x = value; break;
    case ORA: r->nz = r->a |= value; break;
    case AND: r->nz = r->a &= value; break;
    case EOR: r->nz = r->a ^= value; break;
    case ADC: alu_add(r, c, value); break;
    case SBC: alu_add(r, c, value ^ 0xff); break;
    case CMP: alu_compare(r, r->a, value); break;
    case CPX: alu_compare(r, r->x, value); break;
    case CPY: alu_compare(r, r->y, value); break;
    case BIT:
        r->nz = (r->a & value) | (value & 0x80) << 1;
        c->overflow = (uint8_t)(value << 1);
        break;
    default: break;
    }
    // clang-format on
}

ES_INLINE uint32_t alu_stored(const registers *r, operation op) {
    return op == STA ? r->a : op == STX ? r->x : op == STY ? r->y : r->a & r->x;
}

/* An instruction that changes `value`; returns the result. */
ES_INLINE uint32_t alu_modify(registers *r, operation op, uint32_t value) {
    uint32_t carry = r->carry;
    // clang-format off
    switch (op) {
    case ASL: r->carry = value >> 7; value <<= 1; break;
    case ROL: r->carry = value >> 7; value = value << 1 | carry; break;
    case LSR: r->carry = value & 1; value >>= 1; break;
    case ROR: r->carry = value & 1; value = value >> 1 | carry << 7; break;
    case INC: value++; break;
    default: value--; break;
    }
    // clang-format on
    return r->nz = (uint8_t)value;
}

/* An instruction that touches only registers. */
ES_INLINE void alu_implied(registers *r, control *c, operation op) {
    // clang-format off
    switch (op) {
    case ASL: case LSR: case ROL: case ROR: r->a = alu_modify(r, op, r->a); break;
    case TAX: r->nz = r->x = r->a; break;
    case TAY: r->nz = r->y = r->a; break;
    case TXA: r->nz = r->a = r->x; break;
    case TYA: r->nz = r->a = r->y; break;
    case TSX: r->nz = r->x = c->stack; break;
    case TXS: c->stack = (uint8_t)r->x; break;
    case INX: r->x = alu_modify(r, INC, r->x); break;
    case INY: r->y = alu_modify(r, INC, r->y); break;
    case DEX: r->x = alu_modify(r, DEC, r->x); break;
    case DEY: r->y = alu_modify(r, DEC, r->y); break;
    case CLC: case SEC: r->carry = op == SEC; break;
    case CLD: case SED: c->decimal = op == SED; break;
    case CLI: case SEI: c->interrupt = op == SEI; break;
    case CLV: c->overflow = 0; break;
    default: break;
    }
    // clang-format on
}

ES_INLINE bool alu_branches(const registers *r, const control *c, operation op) {
    // clang-format off
    switch (op) {
    case BPL: return !(r->nz & 0x180);
    case BMI: return r->nz & 0x180;
    case BVC: return !(c->overflow & 0x80);
    case BVS: return c->overflow & 0x80;
    case BCC: return !r->carry;
    case BCS: return r->carry;
    case BNE: return (uint8_t)r->nz;
    default: return !(uint8_t)r->nz;
    }
    // clang-format on
}

#endif
