#include "beam.h"

#include "objects.h"
#include "paint.h"

enum { NEVER = 1 << 30 };

/* The two layers of each collision latch: bit 6 then bit 7 of CXM0P, and so on. */
static const uint8_t latch_pairs[16][2] = {
    {M0, P0}, {M0, P1}, {M1, P1}, {M1, P0}, {P0, BL}, {P0, PF}, {P1, BL}, {P1, PF},
    {M0, BL}, {M0, PF}, {M1, BL}, {M1, PF}, {0, 0},   {BL, PF}, {M0, M1}, {P0, P1}};
enum { UNUSED_LATCH = 12 };

/* Notes the collisions of this line, up to pixel `end`. */
ES_INLINE void collide(beam *b, int end) {
    mask counts = b->line[LIT] & tables.from[b->counted] & ~tables.from[end];
    mask seen = b->line[0], twice = {0};
#pragma GCC unroll 8
    for (int layer = 1; layer <= PF; layer++) {
        twice |= seen & b->line[layer];
        seen |= b->line[layer];
    }
    twice &= counts;
    if (!MASK_ANY(twice))
        return;
    b->any_hits = true;
#pragma GCC unroll 16
    for (int latch = 0; latch < 16; latch++)
        if (latch != UNUSED_LATCH)
            b->hits[latch] |=
                (b->line[latch_pairs[latch][0]] & counts) & b->line[latch_pairs[latch][1]];
}

ES_INLINE void latch_hits(beam *b) {
    if (!b->any_hits)
        return;
    uint32_t latches = 0;
#pragma GCC unroll 16
    for (int latch = 0; latch < 16; latch++) {
        latches |= (uint32_t)MASK_ANY(b->hits[latch]) << latch;
        b->hits[latch] = (mask){0};
    }
    b->v.collisions |= (uint16_t)latches;
    b->any_hits = false;
}

/* Paints the rest of the row, as the colours and priorities now stand. */
ES_INLINE void paint_row(beam *b, painter *paint) {
    mask first = b->line[P0] | b->line[M0], second = b->line[P1] | b->line[M1];
    mask field = b->line[PF] | b->line[BL];
    int mode = b->v.reg[CTRLPF] & (SCORE_MODE | PRIORITY_MODE);
    if (mode == SCORE_MODE || (mode > PRIORITY_MODE && enabled_layers(&b->v) == 1 << PF)) {
        first |= b->line[PF] & ~tables.from[WIDTH / 2];
        second |= b->line[PF];
    } else if (mode) {
        first &= ~field;
        second &= ~field;
    }
    planes p = {.low = first | (field & ~second),
                .high = first | second,
                .lit = b->line[LIT] & tables.from[b->v.bar * 8]};
    paint(b->row, &p, b->shades, b->painted);
}

/* Comes before any change to the colours or priorities. */
ES_INLINE void paint_to_beam(beam *b, painter *paint) {
    if (paint && b->v.x > b->painted) {
        paint_row(b, paint);
        b->painted = b->v.x;
    }
}

/* In this mode, which objects are enabled decides the playfield's colour. */
ES_INLINE bool any_write_recolours(const beam *b) {
    return (b->v.reg[CTRLPF] & (SCORE_MODE | PRIORITY_MODE)) == (SCORE_MODE | PRIORITY_MODE);
}

ES_INLINE void aim(beam *b, bool draws) {
    int row = b->v.line - b->v.top;
    b->line_end = (b->v.line + 1) * LINE_CLOCKS;
    b->pixel_zero = b->line_end - WIDTH;
    if (draws)
        b->row = row < b->tv->height ? b->canvas + row * WIDTH : b->spare_row;
}

ES_INLINE void close_lines(beam *b, int32_t clock, bool collides, painter *paint) {
    video *v = &b->v;
    const int last_line = b->tv->first_line + b->tv->height - 1;
    if (v->phase == ABOVE_WINDOW) {
        v->phase = IN_WINDOW;
        v->line = v->top;
        aim(b, paint);
    }
    while (clock > b->line_end) {
        if (collides)
            collide(b, WIDTH);
        if (paint)
            paint_row(b, paint);
        bool repeats = !(v->x | v->bar | v->next_bar | b->line_end_matters);
#pragma GCC unroll 8
        for (int layer = 0; layer < LAYERS; layer++)
            b->line[layer] = b->now[layer];
        b->counted = b->painted = v->x = 0;
        v->bar = v->next_bar;
        v->next_bar = 0;
        while (repeats && clock > b->line_end + LINE_CLOCKS && v->line < last_line) {
            const uint8_t *above = b->row;
            v->line++;
            aim(b, paint);
            if (paint && b->row != b->spare_row)
                memcpy(b->row, above, WIDTH);
        }
        if (v->line == last_line) {
            v->phase = BELOW_WINDOW;
            b->line_end = b->pixel_zero = NEVER;
            return;
        }
        v->line++;
        aim(b, paint);
        if (b->line_end_matters)
            end_line(b);
    }
}

ES_INLINE void write_graphics(beam *b, int n, uint8_t value) {
    video *v = &b->v;
    v->reg[GRP0 + n] = value;
    v->reg[OLD_GRP1 - n] = v->reg[GRP1 - n];
    if (!v->reg[VDELP0 + n])
        show_player(b, n);
    if (v->reg[VDELP1 - n])
        show_player(b, 1 - n);
    if (n == 1) {
        v->reg[OLD_ENABL] = v->reg[ENABL];
        if (v->reg[VDELBL])
            show_ball(b);
    }
}

ES_INLINE void write_size(beam *b, int n, uint8_t value) {
    video *v = &b->v;
    if (value == v->reg[NUSIZ0 + n] && !v->hidden[n] && !v->star_look)
        return;
    v->reg[NUSIZ0 + n] = value;
    v->hidden[n] = 0;
    if (n == 0)
        v->star_look = STAR_NORMAL;
    place_player(b, n);
    place_missile(b, n);
}

ES_INLINE void write_control(beam *b, uint32_t cycle, uint8_t value, painter *paint) {
    video *v = &b->v;
    if ((value ^ v->reg[CTRLPF]) & (SCORE_MODE | PRIORITY_MODE))
        paint_to_beam(b, paint);
    v->reg[CTRLPF] = value;
    place_ball(b);
    if (v->reflected == (value & 1))
        return;
    if (cycle % LINE_CYCLES * 3 < 147) {
        v->reflected ^= 1;
        show_playfield(b);
    } else {
        b->line_end_matters = true;
    }
}

ES_INLINE void reset_missile(beam *b, int n, uint8_t position) {
    b->v.position[M0 + n] = position;
    if (n == 0)
        b->v.star_look = STAR_NORMAL;
    place_missile(b, n);
}

ES_INLINE void lock_missile(beam *b, int n, uint8_t value) {
    video *v = &b->v;
    bool released = v->reg[RESMP0 + n] && !value;
    int middle = 4 << spacings[v->reg[NUSIZ0 + n] & 7].size;
    v->reg[RESMP0 + n] = value;
    if (released)
        reset_missile(b, n, wrap_pixel(v->position[P0 + n] + middle));
    else
        show_missile(b, n);
}

/* False if the beam must first move on, after which the event is a late one. */
ES_INLINE bool write_player_reset(beam *b, int n, uint32_t cycle) {
    uint8_t position = reset_position(cycle, 5);
    enum overlap overlap = player_overlap(&b->v, n, position);
    if (overlap != WITHIN_COPY)
        reset_player(b, n, position, overlap == CLEAR_OF_COPY);
    return overlap != WITHIN_COPY;
}

ES_INLINE void flush(beam *b, bool collides, painter *paint) {
    if (b->v.phase == IN_WINDOW)
        paint_to_beam(b, paint);
    if (collides) {
        collide(b, b->v.x);
        b->counted = b->v.x;
        latch_hits(b);
    }
}

ES_INLINE void play(beam *b, const event *next, const event *end, bool collides, painter *paint) {
    video *v = &b->v;
    while (next < end) {
        event e = *next++;
    again:;
        const int32_t clock = event_clock(e);
        if (__builtin_expect_with_probability(clock > b->line_end, 1, 0.3))
            close_lines(b, clock, collides, paint);
        const int32_t x = clock - b->pixel_zero;
        v->x = x > v->x ? x : v->x;
        const uint32_t cycle = event_cycle(e), reg = event_register(e);
        const uint8_t value = (uint8_t)e;
        if (paint && any_write_recolours(b))
            paint_to_beam(b, paint);

        // clang-format off
        switch (reg) {
        case VBLANK: v->reg[VBLANK] = value; show_vblank(b); break;
        case NUSIZ0: write_size(b, 0, value); break;
        case NUSIZ1: write_size(b, 1, value); break;
        case COLUP0: case COLUP1: case COLUPF: case COLUBK:
            paint_to_beam(b, paint);
            v->reg[reg] = value;
            if (paint)
                b->shades[reg - COLUP0] = b->palette[value | v->colourless];
            break;
        case CTRLPF: write_control(b, cycle, value, paint); break;
        case REFP0: case REFP1: v->reg[reg] = value; place_player(b, (int)reg - REFP0); break;
        case PF0: case PF1: case PF2: v->reg[reg] = value; show_playfield(b); break;
        case RESP0: case RESP1:
            if (write_player_reset(b, (int)reg - RESP0, cycle))
                break;
            e += (LATE_RESP0 - RESP0) << 8;
            goto again;
        case LATE_RESP0: case LATE_RESP1:
            reset_player(b, (int)reg - LATE_RESP0, reset_position(cycle, 5), true);
            break;
        case RESM0: reset_missile(b, 0, missile_position(v, M0, cycle)); break;
        case RESM1: reset_missile(b, 1, missile_position(v, M1, cycle)); break;
        case RESBL: v->position[BL] = missile_position(v, BL, cycle); place_ball(b); break;
        case GRP0: write_graphics(b, 0, value); break;
        case GRP1: write_graphics(b, 1, value); break;
        case ENAM0: case ENAM1: v->reg[reg] = value; show_missile(b, (int)reg - ENAM0); break;
        case ENABL: case VDELBL: v->reg[reg] = value; show_ball(b); break;
        case HMM0:
            if (value == 0x60 && v->reg[HMM0] == 0x70 && (int32_t)cycle == v->hmove_cycle + 21) {
                v->stars = 1;
                b->line_end_matters = true;
            }
            v->reg[HMM0] = value;
            break;
        case HMP0: case HMP1: case HMM1: case HMBL: v->reg[reg] = value; break;
        case VDELP0: case VDELP1: v->reg[reg] = value; show_player(b, (int)reg - VDELP0); break;
        case RESMP0: case RESMP1: lock_missile(b, (int)reg - RESMP0, value); break;
        case HMOVE: hmove(b, cycle); break;
        case HMCLR: memset(&v->reg[HMP0], 0, OBJECTS); break;
        case CXCLR:
            latch_hits(b);
            v->collisions = 0;
            b->counted = v->x;
            break;
        case FLUSH: flush(b, collides, paint); break;
        }
        // clang-format on
    }
}

#define PLAYER(name, target, collides, paint)                                                      \
    target __attribute__((flatten)) static void name(beam *b, const event *next,                   \
                                                     const event *end) {                           \
        play(b, next, end, collides, paint);                                                       \
    }
#define PLAYERS(width, target)                                                                     \
    PLAYER(collide_##width, target, true, NULL)                                                    \
    PLAYER(draw_##width, target, false, paint_##width)                                             \
    PLAYER(both_##width, target, true, paint_##width)

PLAYERS(baseline, )
PLAYERS(avx2, ES_TARGET_AVX2)
PLAYERS(avx512, ES_TARGET_AVX512)

void beam_begin(beam *b, const video *v, const television *tv, es_width width, bool collides,
                uint8_t *canvas, const uint8_t *palette) {
    static beam_player *const players[][3] = {
        [ES_BASELINE] = {collide_baseline, draw_baseline, both_baseline},
        [ES_AVX2] = {collide_avx2, draw_avx2, both_avx2},
        [ES_AVX512] = {collide_avx512, draw_avx512, both_avx512}};
    b->play = players[width][canvas ? 1 + collides : 0];
    b->v = *v;
    b->tv = tv;
    b->canvas = canvas;
    b->palette = palette;
    b->counted = b->painted = v->x;
    b->line_end_matters = true;
    b->any_hits = false;
    memset(b->hits, 0, sizeof b->hits);
    for (int i = 0; canvas && i < 4; i++)
        b->shades[i] = palette[v->reg[COLUP0 + i] | v->colourless];
    for (int object = 0; object < OBJECTS; object++)
        place_object(b, object);
    show_playfield(b);
    show_vblank(b);
    memcpy(b->line, b->now, sizeof b->line);
    b->pixel_zero = NEVER;
    b->line_end = v->phase == ABOVE_WINDOW ? tv->first_line * LINE_CLOCKS - 1 : NEVER;
    if (v->phase == IN_WINDOW)
        aim(b, canvas);
}
