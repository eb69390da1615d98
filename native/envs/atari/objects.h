/* From the TIA's registers to the beam's masks. A change holds from the beam's position on. */
#ifndef ATARI_OBJECTS_H
#define ATARI_OBJECTS_H

#include "beam.h"

/* By NUSIZ's low three bits. A mode with fewer than three copies repeats one. */
static const struct spacing {
    uint8_t second, third, size;
} spacings[8] = {{0, 0, 0},   {16, 16, 0}, {32, 32, 0}, {16, 32, 0},
                 {64, 64, 0}, {0, 0, 1},   {32, 64, 0}, {0, 0, 2}};

ES_INLINE void set_layer(beam *b, int layer, const mask *shape) {
    mask ahead = tables.from[b->v.x];
    b->now[layer] = *shape;
    b->line[layer] = (b->line[layer] & ~ahead) | (*shape & ahead);
}

ES_INLINE void switch_layer(beam *b, int layer, const mask *shape, bool on) {
    mask shown = *shape & -(uint64_t)on;
    set_layer(b, layer, &shown);
}

ES_INLINE uint8_t player_graphics(const video *v, int n) {
    return v->reg[(v->reg[VDELP0 + n] ? OLD_GRP0 : GRP0) + n];
}

ES_INLINE bool missile_enabled(const video *v, int n) {
    return v->reg[ENAM0 + n] & ~v->reg[RESMP0 + n];
}

ES_INLINE bool ball_enabled(const video *v) { return v->reg[v->reg[VDELBL] ? OLD_ENABL : ENABL]; }

/* Bit i is set if layer i would show anything, wherever it is. */
ES_INLINE uint32_t enabled_layers(const video *v) {
    return (uint32_t)((player_graphics(v, 0) != 0) << P0 | (player_graphics(v, 1) != 0) << P1 |
                      missile_enabled(v, 0) << M0 | missile_enabled(v, 1) << M1 |
                      ball_enabled(v) << BL | (v->reg[PF0] || v->reg[PF1] || v->reg[PF2]) << PF);
}

/* Copies lie a multiple of their own width apart, and 32 divides 160: so one 32-bit pattern,
 * repeated along the line, serves them all. */
ES_INLINE void show_player(beam *b, int n) {
    uint32_t bits = b->shapes[n][player_graphics(&b->v, n)], by = b->rotation[n];
    bits = bits << (by & 31) | bits >> (-by & 31);
    mask shape = (mask)((mask_words){0} + bits) & b->copies[P0 + n];
    set_layer(b, P0 + n, &shape);
}

ES_INLINE void show_missile(beam *b, int n) {
    switch_layer(b, M0 + n, &b->copies[M0 + n], missile_enabled(&b->v, n));
}

ES_INLINE void show_ball(beam *b) { switch_layer(b, BL, &b->copies[BL], ball_enabled(&b->v)); }

ES_INLINE void show_playfield(beam *b) {
    mask(*parts)[256] = tables.playfield[b->v.reflected];
    mask shape = parts[0][b->v.reg[PF0]] | parts[1][b->v.reg[PF1]] | parts[2][b->v.reg[PF2]];
    set_layer(b, PF, &shape);
}

ES_INLINE void show_vblank(beam *b) { switch_layer(b, LIT, &tables.from[0], !b->v.reg[VBLANK]); }

ES_INLINE void place_player(beam *b, int n) {
    struct spacing spacing = spacings[b->v.reg[NUSIZ0 + n] & 7];
    uint32_t start = b->v.position[P0 + n] + (spacing.size != 0u);
    const mask *spans = &tables.span[3 + spacing.size][start];
    mask copies = spans[0] | spans[spacing.second] | spans[spacing.third];
    b->copies[P0 + n] = b->v.hidden[n] ? copies & ~spans[0] : copies;
    b->shapes[n] = tables.player[spacing.size][b->v.reg[REFP0 + n] != 0];
    b->rotation[n] = start;
    show_player(b, n);
}

ES_INLINE void place_missile(beam *b, int n) {
    struct spacing spacing = spacings[b->v.reg[NUSIZ0 + n] & 7];
    int look = n == 0 ? b->v.star_look : STAR_NORMAL;
    int size = (b->v.reg[NUSIZ0 + n] >> 4 & 3) | (look == STAR_WIDE);
    const mask *spans = &tables.span[size][b->v.position[M0 + n]];
    mask copies = spans[0] | spans[spacing.second] | spans[spacing.third];
    b->copies[M0 + n] = copies & -(uint64_t)(look != STAR_HIDDEN);
    show_missile(b, n);
}

ES_INLINE void place_ball(beam *b) {
    b->copies[BL] = tables.span[b->v.reg[CTRLPF] >> 4 & 3][b->v.position[BL]];
    show_ball(b);
}

/* `pixel` is less than a line's width off the line. */
ES_INLINE uint8_t wrap_pixel(int pixel) {
    return (uint8_t)(pixel < 0 ? pixel + WIDTH : pixel >= WIDTH ? pixel - WIDTH : pixel);
}

/* Where a reset at this cycle puts an object that starts `lag` pixels after the beam. */
ES_INLINE uint8_t reset_position(uint32_t cycle, int lag) {
    int pixel = (int)(cycle % LINE_CYCLES * 3) - BLANK_CLOCKS;
    return pixel < 0 ? (uint8_t)(lag - 2) : wrap_pixel(pixel + lag);
}

/* As reset_position, with the exceptions that ALE makes soon after an HMOVE. */
ES_INLINE uint8_t missile_position(const video *v, int object, uint32_t cycle) {
    static const struct {
        uint8_t object, cycles_after, clock, pixel;
    } exceptions[] = {{M0, 20, 69, 8}, {M1, 3, 18, 3},   {BL, 3, 18, 3},  {BL, 6, 27, 5},
                      {BL, 7, 30, 6},  {BL, 18, 60, 10}, {BL, 18, 69, 10}};
    int32_t after = (int32_t)cycle - v->hmove_cycle;
    for (size_t i = 0; after <= 20 && i < sizeof exceptions / sizeof *exceptions; i++)
        if (exceptions[i].object == object && exceptions[i].cycles_after == after &&
            exceptions[i].clock == cycle % LINE_CYCLES * 3)
            return exceptions[i].pixel;
    return reset_position(cycle, 4);
}

enum overlap { CLEAR_OF_COPY, AT_COPY_START, WITHIN_COPY };

/* How a player's new position lies to its present copies. */
ES_INLINE enum overlap player_overlap(const video *v, int n, int position) {
    struct spacing spacing = spacings[v->reg[NUSIZ0 + n] & 7];
    int past = wrap_pixel(position - v->position[P0 + n]);
    past -= past >= spacing.third ? spacing.third : past >= spacing.second ? spacing.second : 0;
    return past < 4 ? AT_COPY_START : past < 4 + (8 << spacing.size) ? WITHIN_COPY : CLEAR_OF_COPY;
}

ES_INLINE void reset_player(beam *b, int n, uint8_t position, bool hidden) {
    b->v.position[P0 + n] = position;
    b->v.hidden[n] = hidden;
    b->line_end_matters = true;
    place_player(b, n);
}

ES_INLINE void place_object(beam *b, int object) {
    if (object == BL)
        place_ball(b);
    else if (object >= M0)
        place_missile(b, object - M0);
    else
        place_player(b, object - P0);
}

ES_INLINE void move_object(beam *b, int object, const int8_t *motions, bool changed) {
    int by = motions[b->v.reg[HMP0 + object] >> 4];
    if (by || changed) {
        b->v.position[object] = wrap_pixel(b->v.position[object] + by);
        place_object(b, object);
    }
}

ES_INLINE void hmove(beam *b, uint32_t cycle) {
    video *v = &b->v;
    uint32_t line_cycle = cycle % LINE_CYCLES;
    const int8_t *motions = tables.motion[line_cycle];
    if ((line_cycle <= 20 || line_cycle == 75) && !b->tv->hides_hmove)
        *(v->x < 8 ? &v->bar : &v->next_bar) = 1;
    bool hidden0 = v->hidden[0], hidden1 = v->hidden[1], odd_star = v->star_look;
    v->hidden[0] = v->hidden[1] = v->stars = v->star_look = 0;
    v->hmove_cycle = (int32_t)cycle;
    move_object(b, P0, motions, hidden0);
    move_object(b, P1, motions, hidden1);
    move_object(b, M0, motions, odd_star);
    move_object(b, M1, motions, false);
    move_object(b, BL, motions, false);
}

/* What changes as the beam leaves a line of the window. */
ES_INLINE void end_line(beam *b) {
    static const uint8_t star_moves[4] = {33, 0, 17, 18};
    static const uint8_t star_looks[4] = {STAR_WIDE, STAR_HIDDEN, STAR_NORMAL, STAR_NORMAL};
    video *v = &b->v;
    if (v->reflected != (v->reg[CTRLPF] & 1)) {
        v->reflected ^= 1;
        show_playfield(b);
    }
    for (int n = 0; n < 2; n++)
        if (v->hidden[n]) {
            v->hidden[n] = 0;
            place_player(b, n);
        }
    if (v->stars) {
        v->position[M0] = wrap_pixel(v->position[M0] - star_moves[v->stars - 1]);
        v->star_look = star_looks[v->stars - 1];
        v->stars = v->stars % 4 + 1;
        place_missile(b, 0);
    }
    b->line_end_matters = v->stars;
}

#endif
