/* From the TIA's colours to RGB and grey, as ALE maps them. Colour 0 is black in all. */
#ifndef ATARI_PALETTES_H
#define ATARI_PALETTES_H

#include <stdint.h>

typedef struct palette_tables {
    uint8_t identity[256];
    uint8_t grey[2][256]; /* NTSC, then PAL. */
    uint8_t rgb[2][3][256];
} palette_tables;

/* Filled as the library loads. */
extern palette_tables palettes __attribute__((visibility("hidden")));

#endif
