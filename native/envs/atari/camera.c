#include "camera.h"

#include <string.h>

#include "palettes.h"

void camera_prepare(camera *c, const display *d, bool grey, int height, int width) {
    c->display = d;
    c->channels = grey ? 1 : 3;
    for (int channel = 0; channel < c->channels; channel++)
        c->palettes[channel] = grey ? palettes.grey[d->tv.pal] : palettes.rgb[d->tv.pal][channel];
    resizer_prepare(&c->resizer, d->tv.height, height, width, d->width);
}

ES_INLINE void brighten(uint8_t *restrict picture, const uint8_t *restrict other, int size) {
    for (int i = 0; i < size; i++)
        picture[i] = other[i] > picture[i] ? other[i] : picture[i];
}

ES_TARGET_AVX2 static void brighten_avx2(uint8_t *picture, const uint8_t *other, int size) {
    brighten(picture, other, size);
}

static void interleave(uint8_t *restrict channel, const uint8_t *restrict plane, int size) {
    for (int i = 0; i < size; i++)
        channel[3 * i] = plane[i];
}

void camera_shoot(camera *c, const exposure *exposures, int count, uint8_t *frame) {
    const display *d = c->display;
    for (int channel = 0; channel < c->channels; channel++) {
        for (int i = 0; i < count; i++) {
            uint8_t *canvas = c->canvases[i > 0];
            if (channel > 0 || !exposures[i].drawn)
                screen_show(exposures[i].screen, d, c->palettes[channel], canvas);
            if (i > 0 && d->width != ES_BASELINE)
                brighten_avx2(c->canvases[0], canvas, d->tv.height * WIDTH);
            else if (i > 0)
                brighten(c->canvases[0], canvas, d->tv.height * WIDTH);
        }
        c->resizer.run(&c->resizer, c->canvases[0], c->channels == 1 ? frame : c->plane);
        if (c->channels > 1)
            interleave(frame + channel, c->plane, c->resizer.rows.size * c->resizer.columns.size);
    }
}

/* Each store but the last runs one byte into the next pixel. */
static void colour_row(const uint8_t *restrict row, const uint8_t (*colours)[4],
                       uint8_t *restrict rgb) {
#pragma GCC unroll 8
    for (int x = 0; x < WIDTH - 1; x++)
        memcpy(rgb + 3 * x, colours[row[x]], 4);
    memcpy(rgb + 3 * (WIDTH - 1), colours[row[WIDTH - 1]], 3);
}

void camera_render(camera *c, const screen *s, uint8_t *rgb) {
    const display *d = c->display;
    uint8_t colours[256][4] = {{0}};
    for (int colour = 0; colour < 256; colour++)
        for (int channel = 0; channel < 3; channel++)
            colours[colour][channel] = palettes.rgb[d->tv.pal][channel][colour];
    screen_show(s, d, palettes.identity, c->canvases[0]);
    const uint8_t *row = c->canvases[0];
    for (int y = 0; y < d->tv.height; y++, row += WIDTH, rgb += 3 * WIDTH)
        if (y && !memcmp(row, row - WIDTH, WIDTH))
            memcpy(rgb, rgb - 3 * WIDTH, 3 * WIDTH);
        else
            colour_row(row, (const uint8_t (*)[4])colours, rgb);
}
