/* The ROM, decoded ahead of time: an instruction for every byte at which one might start. */
#ifndef ATARI_PROGRAM_H
#define ATARI_PROGRAM_H

#include "machine.h"

/* How an instruction reaches its operand: the addressing mode, narrowed by what the ROM tells of
 * the address. */
// clang-format off
typedef enum place {
    NONE, VALUE,
    RAM, RAM_X, RAM_Y, RAM_ABS, RAM_ABX, RAM_ABY,
    ROM, ROM_X, ROM_Y,
    EXTRA, EXTRA_X, EXTRA_Y, /* A cartridge's own RAM or chip. */
    POINTER, POINTER_X,
    LEVEL, STROBE, PLAYER0, PLAYER1, CLEAR, WAIT, /* In the order of the TIA's kinds of write. */
    INPUT, TIA_X, TIA_ABS, TIA_ABY, RIOT,
    TIMER_LOOP, COUNT_LOOP, DIVIDE_LOOP, /* The head of a loop whose rounds can be computed. */
    BRANCH, STACK, JUMP, VECTOR,
    PLACE_COUNT
} place;
// clang-format on

/* Time is one number, so that one addition advances it: cycles, then 16 bits that count
 * instructions. */
enum { CYCLE = 1 << 16 };

typedef struct instruction {
    const void *handler;
    uint16_t operand;
    union {
        int16_t distance; /* A branch's, in bytes of this table. */
        uint8_t bits;     /* Those that a TIA register keeps. */
        struct {
            uint8_t lowest, highest; /* The timer values on which a loop goes round. */
        };
    };
    /* The time that a taken branch or one round of a loop takes; or a write's event, less its
     * cycle and value. */
    uint32_t detail;
} instruction;

struct program {
    cartridge cart;
    int32_t longest_run; /* The most instructions between two jumps. */
    instruction instructions[MAX_ROM];
};

enum { MAX_FUSED = 4, MAX_HANDLERS = 1024 };

/* The code that runs `count` instructions in a row. */
typedef struct handler {
    const void *code;
    int count;
    struct form {
        uint8_t operation, place;
    } forms[MAX_FUSED];
} handler;

/* threaded.c's. The list ends with one of count 0, which leaves an instruction to cpu_step. */
const handler *cpu_handlers(void);

/* Fills in all but `cart`. */
void program_decode(program *p);

#endif
