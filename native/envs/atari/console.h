/* A console with its cartridge in: reset it, set its controls, and run it a frame at a time. */
#ifndef ATARI_CONSOLE_H
#define ATARI_CONSOLE_H

#include "machine.h"

/* What the consoles of one game share. They must all run on one thread. */
typedef struct model {
    display display;
    board *board;
} model;

typedef struct console {
    machine m;
    const model *model;
    twister random;
    screen screens[2];
} console;

/* Returns NULL, or what is wrong. */
const char *model_open(model *model, const television *tv, es_width width, cartridge_type type,
                       const uint8_t *rom, size_t size);
void model_close(model *model);

/* Leaves the console as it is before its first reset. */
void console_power_on(console *c, const model *model);
void console_reset(console *c);
/* Takes on another's machine and screens, but keeps its own random numbers. */
void console_imitate(console *c, const console *other);
/* Each screen shows one whole frame, with nothing older showing through. */
bool console_is_redrawn(const console *c);

/* If the picture will be wanted, giving a canvas saves drawing it later. The result is true if the
 * canvas then holds it, as screen_show would have written it. */
bool console_run_frame(console *c, uint8_t *canvas, const uint8_t *palette);

static inline const screen *console_screen(const console *c) { return &c->screens[c->m.front]; }

/* Whether a machine from outside, as in a snapshot, is safe to run. */
bool machine_is_sound(const machine *m, const model *model);

#endif
