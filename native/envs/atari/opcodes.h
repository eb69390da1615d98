/* The 6507's instruction set: what each opcode does, how it addresses, its length and cycles. */
#ifndef ATARI_OPCODES_H
#define ATARI_OPCODES_H

#include "envserver.h"

// clang-format off
typedef enum operation {
    /* These read their operand, */
    LDA, LDX, LDY, LAX, ORA, AND, EOR, ADC, SBC, CMP, CPX, CPY, BIT, NOP,
    ANC, ALR, ARR, ANE, LXA, SBX, LAS,
    /* these write it, */
    STA, STX, STY, SAX, SHA, SHX, SHY, TAS,
    /* these do both, */
    ASL, LSR, ROL, ROR, INC, DEC, SLO, RLA, SRE, RRA, DCP, ISB,
    /* and these do neither. */
    TAX, TAY, TXA, TYA, TSX, TXS, INX, INY, DEX, DEY, CLC, SEC, CLD, SED, CLV, CLI, SEI,
    BPL, BMI, BVC, BVS, BCC, BCS, BNE, BEQ,
    PHA, PHP, PLA, PLP, JMP, JSR, RTS, RTI, BRK, JAM,
    OPERATIONS
} operation;
// clang-format on

typedef enum addressing {
    IMP, /* Implied, or the accumulator. */
    IMM,
    REL,
    ZP,
    ZPX,
    ZPY,
    IZX, /* (zp,X) */
    IZY, /* (zp),Y */
    ABS,
    ABX,
    ABY,
    IND
} addressing;

typedef struct opcode {
    uint8_t operation, mode;
} opcode;

extern const opcode opcodes[256];

ES_INLINE int opcode_length(opcode code) { return code.mode == IMP ? 1 : code.mode < ABS ? 2 : 3; }

/* Without what a page crossing or a taken branch adds. */
ES_INLINE int opcode_cycles(opcode code) {
    static const uint8_t to_read[] = {[IMP] = 2, [IMM] = 2, [REL] = 2, [ZP] = 3,
                                      [ZPX] = 4, [ZPY] = 4, [IZX] = 6, [IZY] = 5,
                                      [ABS] = 4, [ABX] = 4, [ABY] = 4};
    static const uint8_t fixed[OPERATIONS] = {[PHA] = 3, [PHP] = 3, [PLA] = 4, [PLP] = 4, [JMP] = 3,
                                              [JSR] = 6, [RTS] = 6, [RTI] = 6, [BRK] = 7};
    if (fixed[code.operation])
        return code.mode == IND ? 5 : fixed[code.operation];
    if (code.operation == LAX && code.mode == ZP)
        return 4; /* ALE's figure; the chip takes 3. */
    if (code.operation < STA || code.mode < ZP)
        return to_read[code.mode];
    int to_write = to_read[code.mode] + (code.mode == IZY || code.mode > ABS);
    return code.operation < ASL ? to_write : to_write + 2;
}

#endif
