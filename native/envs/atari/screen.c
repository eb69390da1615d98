#include "screen.h"

#include <string.h>

#include "objects.h"
#include "palettes.h"

/* ALE draws a little past the point where it stops. That shows on the row where a frame ends. */
typedef struct overrun {
    int32_t black; /* The row is black up to here, */
    int32_t block; /* and the last block of four pixels is all one colour up to here. */
} overrun;

/* Whether ALE would draw the block of four pixels at `x` at one stroke. */
static bool drawn_as_block(const beam *b, int x) {
    enum { p0 = 1 << P0, p1 = 1 << P1, m0 = 1 << M0, m1 = 1 << M1, bl = 1 << BL, pf = 1 << PF };
    static const uint8_t sets[] = {pf, p0,      p1,      p0 | p1, m0,      m1,      m0 | m1,
                                   bl, bl | m0, bl | m1, bl | p1, pf | p0, pf | p1, pf | bl};
    uint32_t enabled = enabled_layers(&b->v);
    if (b->v.reg[VBLANK] || !memchr(sets, (int)enabled, sizeof sets))
        return false;
    if (enabled > pf && b->v.reg[CTRLPF] & SCORE_MODE)
        return false;
    for (int object = 0; object < OBJECTS; object++)
        if (enabled >> object & 1 && b->copies[object][x / 64] >> x % 64 & 15)
            return false;
    return true;
}

/* Plays the events one at a time, noting the overruns on `last_line`. */
static overrun play_last_line(beam *b, const event *next, const event *end, int last_line) {
    overrun over = {0};
    for (; next < end; next++) {
        int before = b->v.line == last_line ? b->v.x : 0;
        int clock = event_clock(*next) - last_line * LINE_CLOCKS;
        if (event_register(*next) != FLUSH && clock > 0) {
            event stop = *next | NO_EFFECT << 8;
            b->play(b, &stop, &stop + 1);
            int x = b->v.x, black = clock <= BLANK_CLOCKS ? LINE_CYCLES - clock : 8;
            if (b->v.bar && x < 8 && black > over.black)
                over.black = black;
            if (x % 4 && before <= (x & ~3) && drawn_as_block(b, x & ~3))
                over.block = (x | 3) + 1;
        }
        b->play(b, next, next + 1);
    }
    return over;
}

/* Draws over what `out` holds. */
static void draw(const display *d, const video *start, const video *stop, const event *events,
                 int32_t count, const uint8_t *palette, uint8_t *out) {
    beam b;
    beam_begin(&b, start, &d->tv, d->width, false, out, palette);
    const event *end = events + count, *split = end - 1;
    if (video_drawn(stop, &d->tv) == d->tv.height * WIDTH) {
        b.play(&b, events, end);
        return;
    }
    uint8_t *row = out + (stop->line - stop->top) * WIDTH, under[WIDTH];
    memcpy(under, row, WIDTH);
    while (split > events && event_clock(split[-1]) > stop->line * LINE_CLOCKS)
        split--;
    b.play(&b, events, split);
    overrun over = play_last_line(&b, split, end, stop->line);
    for (int x = stop->x; x < WIDTH; x++)
        row[x] = x < over.block ? row[over.block - 4] : x < over.black ? palette[0] : under[x];
}

static size_t area(const display *d) { return (size_t)d->tv.height * WIDTH; }

/* Brings `pixels` up to date. */
static void settle(screen *s, const display *d) {
    if (s->black)
        memset(s->pixels, 0, area(d));
    if (s->count)
        draw(d, &s->start, &s->end, s->events, s->count, palettes.identity, s->pixels);
    s->black = false;
    s->count = 0;
}

void screen_clear(screen *s) {
    s->black = true;
    s->count = 0;
}

void screen_set(screen *s, const display *d, const uint8_t *pixels) {
    s->black = false;
    s->count = 0;
    memcpy(s->pixels, pixels, area(d));
}

/* How far drawing that stopped here may have reached, overruns included. */
static int32_t reach(const video *stop, const television *tv) {
    int32_t drawn = video_drawn(stop, tv);
    bool overruns = drawn < tv->height * WIDTH && (stop->x || stop->bar);
    return overruns ? drawn - stop->x + WIDTH : drawn;
}

void screen_record(screen *s, const display *d, const video *start, const video *end,
                   const event *events, int32_t count) {
    if (end->phase == ABOVE_WINDOW || start->phase == BELOW_WINDOW ||
        (count == 2 && !event_cycle(events[0])))
        return;
    bool shows_old = s->count && (start->phase != ABOVE_WINDOW ||
                                  video_drawn(end, &d->tv) < reach(&s->end, &d->tv));
    if (shows_old || count > KEPT_EVENTS)
        settle(s, d);
    if (count > KEPT_EVENTS) {
        draw(d, start, end, events, count, palettes.identity, s->pixels);
        return;
    }
    s->start = *start;
    s->end = *end;
    s->count = count;
    memcpy(s->events, events, (size_t)count * sizeof *events);
}

void screen_dim(screen *s, const display *d, int32_t row) {
    settle(s, d);
    for (size_t i = (size_t)row * WIDTH; i < area(d); i++)
        s->pixels[i] = (s->pixels[i] & 15) >> 1;
}

static void look_up_row(const uint8_t *restrict row, const uint8_t *restrict palette,
                        uint8_t *restrict out) {
    if (memcmp(row, row + 1, WIDTH - 1) == 0)
        memset(out, palette[row[0]], WIDTH);
    else
        for (int x = 0; x < WIDTH; x++)
            out[x] = palette[row[x]];
}

/* How many leading pixels, in whole rows, the events hide. */
static size_t covered(const screen *s, const display *d) {
    bool from_top = s->count && s->start.phase == ABOVE_WINDOW;
    return from_top ? (size_t)video_drawn(&s->end, &d->tv) / WIDTH * WIDTH : 0;
}

bool screen_is_whole(const screen *s, const display *d) { return covered(s, d) == area(d); }

void screen_copy(screen *to, const screen *from, const display *d) {
    size_t hidden = covered(from, d);
    memcpy(to, from, offsetof(screen, events) + (size_t)from->count * sizeof(event));
    if (!from->black)
        memcpy(to->pixels + hidden, from->pixels + hidden, area(d) - hidden);
}

void screen_show(const screen *s, const display *d, const uint8_t *palette, uint8_t *out) {
    size_t hidden = covered(s, d);
    if (s->black)
        memset(out + hidden, 0, area(d) - hidden);
    else
        for (size_t at = hidden; at < area(d); at += WIDTH)
            look_up_row(s->pixels + at, palette, out + at);
    if (s->count)
        draw(d, &s->start, &s->end, s->events, s->count, palette, out);
}
