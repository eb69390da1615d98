/* Flat shapes on an RGB picture, for render hooks. Coordinates are pixels from the top left, and
 * whatever falls outside the picture is dropped. */
#ifndef ENVS_CANVAS_H
#define ENVS_CANVAS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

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

/* A NaN gives 0. fmin and fmax would each be a call. */
static inline double up_to(double value, double most) {
    return value > most ? most : value > 0 ? value : 0;
}

static inline int pixel_within(double position, int size) { return (int)up_to(position, size); }

static inline uint8_t *pixel_at(canvas picture, int x, int y) {
    return picture.rgb + 3 * (y * picture.width + x);
}

static inline void set_pixel(canvas picture, int x, int y, enum colour colour) {
    for (int i = 0; i < 3; i++)
        pixel_at(picture, x, y)[i] = (uint8_t)(colour >> (16 - 8 * i));
}

static inline void blend_pixel(canvas picture, int x, int y, enum colour colour, double cover) {
    uint8_t *pixel = pixel_at(picture, x, y);
    for (int i = 0; i < 3; i++)
        pixel[i] = (uint8_t)(pixel[i] + ((int)(colour >> (16 - 8 * i) & 0xff) - pixel[i]) * cover);
}

static inline void draw_box(canvas picture, point top_left, point bottom_right,
                            enum colour colour) {
    int left = pixel_within(top_left.x, picture.width);
    int right = pixel_within(bottom_right.x, picture.width);
    int top = pixel_within(top_left.y, picture.height);
    int bottom = pixel_within(bottom_right.y, picture.height);
    if (left >= right || top >= bottom)
        return;
    for (int x = left; x < right; x++)
        set_pixel(picture, x, top, colour);
    for (int y = top + 1; y < bottom; y++)
        memcpy(pixel_at(picture, left, y), pixel_at(picture, left, top),
               3 * (size_t)(right - left));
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
    /* Only between these squared distances can a pixel be covered in part. */
    double solid = radius > 0.51 ? (radius - 0.51) * (radius - 0.51) : 0;
    double clear = (radius + 0.51) * (radius + 0.51);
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
            double along = up_to((px * dx + py * dy) / squared_length, 1);
            double across = px - along * dx, down = py - along * dy;
            double squared_distance = across * across + down * down;
            if (squared_distance < solid)
                set_pixel(picture, x, y, colour);
            else if (squared_distance < clear)
                blend_pixel(picture, x, y, colour, up_to(radius + 0.5 - hypot(across, down), 1));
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
