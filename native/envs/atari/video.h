/* The TIA's picture state, and the events that change it.
 *
 * The CPU does not draw. It notes each write that matters as an event, and a beam (beam.h) plays
 * the events: once for the collisions, and again if somebody looks at the picture. */
#ifndef ATARI_VIDEO_H
#define ATARI_VIDEO_H

#include "envserver.h"

enum { LINE_CYCLES = 76, LINE_CLOCKS = 228, BLANK_CLOCKS = 68, WIDTH = 160, MAX_HEIGHT = 250 };

// clang-format off
enum tia_register {
    VSYNC, VBLANK, WSYNC, RSYNC, NUSIZ0, NUSIZ1, COLUP0, COLUP1, COLUPF, COLUBK, CTRLPF, REFP0,
    REFP1, PF0, PF1, PF2, RESP0, RESP1, RESM0, RESM1, RESBL,
    GRP0 = 0x1b, GRP1, ENAM0, ENAM1, ENABL, HMP0, HMP1, HMM0, HMM1, HMBL, VDELP0, VDELP1, VDELBL,
    RESMP0, RESMP1, HMOVE, HMCLR, CXCLR,
    TIA_ADDRESSES = 0x40,
    /* The copies that vertical delay shows. They have no address. */
    OLD_GRP0 = TIA_ADDRESSES, OLD_GRP1, OLD_ENABL, TIA_REGISTERS = OLD_ENABL + 2
};
// clang-format on

enum { SCORE_MODE = 2, PRIORITY_MODE = 4 }; /* Bits of CTRLPF. */
enum object { P0, P1, M0, M1, BL, OBJECTS };

/* The part of a frame that is shown, and what else differs from game to game. */
typedef struct television {
    int32_t first_line, height;
    bool pal;
    bool hides_hmove; /* No black bar after HMOVE. */
} television;

enum phase { ABOVE_WINDOW, IN_WINDOW, BELOW_WINDOW };
enum star_look { STAR_NORMAL, STAR_WIDE, STAR_HIDDEN };

typedef struct video {
    uint8_t reg[TIA_REGISTERS]; /* Only the bits that the TIA keeps. */
    int32_t hmove_cycle;
    int32_t line, x;     /* The position up to which all is drawn. */
    uint16_t collisions; /* Two bits for each collision register. */
    uint8_t phase;
    uint8_t top; /* The line that lands in row 0. */
    uint8_t position[OBJECTS];
    uint8_t hidden[2];     /* A player's first copy, between RESP and the end of the line. */
    uint8_t reflected;     /* The playfield's, which may lag behind CTRLPF. */
    uint8_t bar, next_bar; /* HMOVE's black bar, on this line and on the next. */
    uint8_t stars;         /* Missile 0's starfield: 0, or the next of its four steps. */
    uint8_t star_look;
    uint8_t colourless; /* PAL's colour loss: added to every colour. */
    uint8_t unused[7];
} video;

/* The cycle within the frame, then the register, then the value. */
typedef uint32_t event;

enum {
    NO_EFFECT = 0x40, /* Added to a register: the beam moves as for that write, and no more. */
    FLUSH = 0x80,     /* Brings the collision latches and the picture up to the beam. */
    LATE_RESP0,       /* The beam's own: a RESP that first lets the player be drawn on. */
    LATE_RESP1,
    EVENT_KINDS,
    LAST_EVENT_LINE = 400 /* Events from later lines are moved up to this one. */
};

ES_INLINE event make_event(uint32_t cycle, uint32_t reg, uint32_t value) {
    return cycle << 16 | reg << 8 | value;
}

ES_INLINE uint32_t event_cycle(event e) { return e >> 16; }
ES_INLINE uint32_t event_register(event e) { return e >> 8 & 0xff; }

/* How many pixels of the window the beam has passed. */
ES_INLINE int32_t video_drawn(const video *v, const television *tv) {
    int32_t all = tv->height * WIDTH, drawn = (v->line - v->top) * WIDTH + v->x;
    return v->phase == ABOVE_WINDOW ? 0 : v->phase == BELOW_WINDOW || drawn > all ? all : drawn;
}

#endif
