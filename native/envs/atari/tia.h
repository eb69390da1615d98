/* The TIA as the CPU sees it: writes become events, and reads make the beam catch up. */
#ifndef ATARI_TIA_H
#define ATARI_TIA_H

#include <string.h>

#include "machine.h"

typedef enum write_kind {
    WRITE_LEVEL,  /* Matters only if the value changes. */
    WRITE_STROBE, /* Always matters. */
    WRITE_GRP0,
    WRITE_GRP1,
    WRITE_HMCLR,
    WRITE_WSYNC,
    WRITE_TIMING /* VSYNC and VBLANK. */
} write_kind;

typedef struct tia_write_rule {
    uint8_t bits, kind;
} tia_write_rule;

extern const tia_write_rule tia_write_rules[TIA_ADDRESSES] __attribute__((visibility("hidden")));

enum { FIRST_INPUT = 8 }; /* Of the read registers; the collision latches come first. */

/* Notes a write of `value`, already cut to the register's bits; says whether it matters. */
ES_INLINE bool tia_note_write(uint8_t *written, write_kind kind, uint32_t reg, uint32_t value) {
    uint32_t change = 0, four;
    if (kind == WRITE_WSYNC)
        return false;
    if (kind == WRITE_HMCLR) {
        memcpy(&four, &written[HMP0], 4);
        change = four | written[HMBL];
        memset(&written[HMP0], 0, OBJECTS);
        return change;
    }
    if (kind == WRITE_GRP0 || kind == WRITE_GRP1) {
        int other = kind == WRITE_GRP0;
        reg = (uint32_t)(GRP1 - other);
        change = written[OLD_GRP0 + other] ^ written[GRP0 + other];
        written[OLD_GRP0 + other] = written[GRP0 + other];
    }
    if (kind == WRITE_GRP1) {
        change |= written[OLD_ENABL] ^ written[ENABL];
        written[OLD_ENABL] = written[ENABL];
    }
    change |= written[reg] ^ value;
    written[reg] = (uint8_t)value;
    return kind == WRITE_STROBE || change;
}

/* How long WSYNC holds the CPU. */
ES_INLINE uint32_t tia_wait(uint32_t cycle) {
    return (cycle + LINE_CYCLES - 1) / LINE_CYCLES * LINE_CYCLES - cycle;
}

/* Moves a cycle from a line that an event cannot hold to the same place on an earlier one. */
ES_INLINE uint32_t tia_event_cycle(int64_t cycle) {
    const int64_t last = LAST_EVENT_LINE * LINE_CYCLES;
    return (uint32_t)(cycle < last ? cycle : last + cycle % LINE_CYCLES);
}

void tia_update_inputs(board *b);
/* Plays the events so far, and brings the collision latches up to `cycle`. */
void tia_catch_up(board *b, uint32_t cycle);
uint8_t tia_read(board *b, uint32_t address);
void tia_write(board *b, uint32_t address, uint8_t value);

#endif
