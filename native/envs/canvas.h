/* Flat shapes on an RGB picture, for render hooks. Coordinates are pixels from the top left, and
 * whatever falls outside the picture is dropped. */
#ifndef ENVS_CANVAS_H
#define ENVS_CANVAS_H

#include <math.h>
#include <stdint.h>

enum colour {
    PAPER = 0xfafaf7,
    INK = 0x23272f,
    GREY = 0xb4b9c2,
    BLUE = 0x2f6fde,
    RED = 0xe0483e,
    YELLOW = 0xf5c030
};

typedef struct canvas {
    uint8_t *rgb;
    int height, width;
} canvas;

typedef struct point {
    double x, y;
} point;

static inline int pixel_within(double position, int size) {
    return (int)fmin(fmax(position, 0), size);
}

static inline void blend_pixel(canvas picture, int x, int y, enum colour colour, double cover) {
    uint8_t *pixel = picture.rgb + 3 * (y * picture.width + x);
    for (int i = 0; i < 3; i++)
        pixel[i] = (uint8_t)(pixel[i] + ((int)(colour >> (16 - 8 * i) & 0xff) - pixel[i]) * cover);
}

static inline void draw_box(canvas picture, point top_left, point bottom_right,
                            enum colour colour) {
    int left = pixel_within(top_left.x, picture.width);
    int right = pixel_within(bottom_right.x, picture.width);
    int bottom = pixel_within(bottom_right.y, picture.height);
    for (int y = pixel_within(top_left.y, picture.height); y < bottom; y++)
        for (int x = left; x < right; x++)
            blend_pixel(picture, x, y, colour, 1);
}

static inline canvas blank_canvas(uint8_t *rgb, int height, int width, enum colour colour) {
    canvas picture = {rgb, height, width};
    draw_box(picture, (point){0, 0}, (point){width, height}, colour);
    return picture;
}

/* Everything within `radius` of the segment from a to b, with smooth edges. */
static inline void draw_line(canvas picture, point a, point b, double radius, enum colour colour) {
    double dx = b.x - a.x, dy = b.y - a.y, squared_length = fmax(dx * dx + dy * dy, 1e-9);
    double reach = radius + 2, slope = fabs(dy) > 1e-6 ? dx / dy : 0;
    int bottom = pixel_within(fmax(a.y, b.y) + reach, picture.height);
    for (int y = pixel_within(fmin(a.y, b.y) - reach, picture.height); y < bottom; y++) {
        /* Visit only the pixels near the line, so that a long diagonal costs its length. */
        double from = fmin(a.x, b.x), to = fmax(a.x, b.x);
        if (slope != 0) {
            double crossing = a.x + (y - a.y) * slope, spread = reach * fabs(slope);
            from = fmax(from, crossing - spread);
            to = fmin(to, crossing + spread);
        }
        int right = pixel_within(to + reach, picture.width);
        for (int x = pixel_within(from - reach, picture.width); x < right; x++) {
            double px = x + 0.5 - a.x, py = y + 0.5 - a.y;
            double along = fmin(fmax((px * dx + py * dy) / squared_length, 0), 1);
            double cover = radius + 0.5 - hypot(px - along * dx, py - along * dy);
            if (cover > 0)
                blend_pixel(picture, x, y, colour, fmin(cover, 1));
        }
    }
}

static inline void draw_disc(canvas picture, point centre, double radius, enum colour colour) {
    draw_line(picture, centre, centre, radius, colour);
}

/* The point `length` away, at an angle measured clockwise from straight up. */
static inline point point_toward(point from, double angle, double length) {
    return (point){from.x + length * sin(angle), from.y - length * cos(angle)};
}

#endif
