#include "picture.h"

#include "canvas.h"
#include "trig.h"

#define FLOOR_DEPTH 2.0 /* How far the floor reaches before and behind the focus, in metres. */

static const enum colour light_tile = 0xe9ebef, dark_tile = 0xdadde3;

typedef struct projection {
    const double *focus;
    trig tilt;
    double scale; /* Pixels to a metre. */
} projection;

static point project(projection p, double x, double y, double z) {
    double up = (y - p.focus[1]) * p.tilt.sin + (z - p.focus[2]) * p.tilt.cos;
    return (point){PICTURE_SIZE / 2 + p.scale * (x - p.focus[0]), PICTURE_SIZE / 2 - p.scale * up};
}

static double distance_of(projection p, const capsule *c) {
    return c->centre[1] * p.tilt.cos - c->centre[2] * p.tilt.sin;
}

static void draw_floor(canvas picture, projection p, double tile) {
    int drawn[2] = {-1, -1}; /* A row of an even rank of tiles, and one of an odd rank. */
    for (int row = 0; row < PICTURE_SIZE; row++) {
        double up = (PICTURE_SIZE / 2 - row - 0.5) / p.scale;
        double behind = (up + p.focus[2] * p.tilt.cos) / p.tilt.sin;
        if (fabs(behind) * p.tilt.cos > FLOOR_DEPTH)
            continue;
        int64_t rank = (int64_t)floor((p.focus[1] + behind) / tile);
        if (drawn[rank & 1] >= 0) {
            memcpy(pixel_at(picture, 0, row), pixel_at(picture, 0, drawn[rank & 1]),
                   3 * PICTURE_SIZE);
            continue;
        }
        drawn[rank & 1] = row;
        for (int column = 0; column < PICTURE_SIZE; column++) {
            double x = p.focus[0] + (column + 0.5 - PICTURE_SIZE / 2) / p.scale;
            bool dark = (rank + (int64_t)floor(x / tile)) & 1;
            set_pixel(picture, column, row, dark ? dark_tile : light_tile);
        }
    }
}

/* `height` is 1 for the capsule itself, and 0 for its shadow. */
static void draw_capsule(canvas picture, projection p, const capsule *c, double height,
                         double outline, enum colour colour) {
    const double *at = c->centre, *half = c->half;
    point a = project(p, at[0] + half[0], at[1] + half[1], height * (at[2] + half[2]));
    point b = project(p, at[0] - half[0], at[1] - half[1], height * (at[2] - half[2]));
    double radius = p.scale * c->radius * (height ? 1 : p.tilt.sin);
    draw_line(picture, a, b, radius + outline, colour);
}

static void sort_far_to_near(projection p, capsule *capsules, int count) {
    for (int i = 1; i < count; i++)
        for (capsule *c = capsules + i; c > capsules && distance_of(p, c) > distance_of(p, c - 1);
             c--) {
            capsule nearer = c[-1];
            c[-1] = *c;
            *c = nearer;
        }
}

void draw_scene(uint8_t *rgb, camera view, capsule *capsules, int count) {
    static const enum colour colours[] = {BLUE, YELLOW, RED};
    projection p = {view.focus, sine_cosine(view.tilt * PI / 180), PICTURE_SIZE / view.span};
    canvas picture = blank_canvas(rgb, PICTURE_SIZE, PICTURE_SIZE, PAPER);
    if (view.tile) {
        draw_floor(picture, p, view.tile);
        for (int i = 0; i < count; i++)
            draw_capsule(picture, p, &capsules[i], 0, 0, GREY);
    }
    sort_far_to_near(p, capsules, count);
    for (const capsule *c = capsules; c < capsules + count; c++) {
        draw_capsule(picture, p, c, 1, 1, INK);
        draw_capsule(picture, p, c, 1, 0, c->body ? colours[(c->body - 1) % 3] : GREY);
    }
}
