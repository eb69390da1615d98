/* The beam plays events. It gathers each line as one mask for each object, and at the line's end
 * finds the collisions, paints the row, or does both. */
#ifndef ATARI_BEAM_H
#define ATARI_BEAM_H

#include "masks.h"

enum { PF = OBJECTS, LIT, LAYERS }; /* After the objects: the playfield, and where VBLANK is off. */

typedef struct beam beam;
typedef void beam_player(beam *b, const event *events, const event *end);

struct beam {
    mask now[LAYERS];     /* What the registers would put on a whole line. */
    mask line[LAYERS];    /* What they have put on this one, and from the beam on `now`. */
    mask copies[OBJECTS]; /* Where each object would be, with all its bits set. */
    mask hits[16]; /* For each collision latch, where it has been hit since the last flush. */
    video v;
    const television *tv;
    const uint32_t *shapes[2]; /* Each player's pattern, by its graphics. */
    uint32_t rotation[2];
    int32_t line_end;   /* The clock past which the line is closed. */
    int32_t pixel_zero; /* The clock of the line's first pixel. */
    int32_t counted;    /* Collisions left of this pixel are dealt with. */
    int32_t painted;    /* So are the row's pixels. */
    bool any_hits;
    bool line_end_matters; /* Some state may change at the line's end. */
    uint8_t shades[4];     /* The four colour registers, through the palette. */
    const uint8_t *palette;
    uint8_t *canvas, *row;
    uint8_t spare_row[WIDTH]; /* Takes the rows that lie below the canvas. */
    beam_player *play;
};

/* With a canvas, each pixel is written there as palette[colour]. */
void beam_begin(beam *b, const video *v, const television *tv, es_width width, bool collides,
                uint8_t *canvas, const uint8_t *palette);

#endif
