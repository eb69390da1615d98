/* One of the console's two picture buffers.
 *
 * A frame is kept as its events, and drawn only if somebody looks. Most are replaced unseen. A
 * frame that stops short leaves older pixels showing, so then the older frame is drawn first. */
#ifndef ATARI_SCREEN_H
#define ATARI_SCREEN_H

#include "beam.h"

enum { KEPT_EVENTS = 3072 };

/* What is the same for every screen of a game. */
typedef struct display {
    television tv;
    es_width width;
} display;

typedef struct screen {
    bool black;    /* `pixels` stands for zeros, whatever it holds. */
    int32_t count; /* Of events that are yet to be drawn over `pixels`. */
    video start, end;
    event events[KEPT_EVENTS];
    uint8_t pixels[MAX_HEIGHT * WIDTH];
} screen;

void screen_clear(screen *s);
void screen_set(screen *s, const display *d, const uint8_t *pixels);
/* Adds a stretch of drawing. The last event is a FLUSH. */
void screen_record(screen *s, const display *d, const video *start, const video *end,
                   const event *events, int32_t count);
/* Darkens the rows from `row` on, as ALE marks a frame that is taking too long. */
void screen_dim(screen *s, const display *d, int32_t row);
/* The last frame drew every pixel. */
bool screen_is_whole(const screen *s, const display *d);
void screen_copy(screen *to, const screen *from, const display *d);
/* Writes each pixel as palette[colour]. */
void screen_show(const screen *s, const display *d, const uint8_t *palette, uint8_t *out);

#endif
