/* The RIOT's timer and ports. Its 128 bytes of RAM are in `machine`. */
#ifndef ATARI_RIOT_H
#define ATARI_RIOT_H

#include "envserver.h"

typedef struct riot {
    uint32_t written; /* The cycle of the last write to the timer. */
    uint32_t offset;  /* Not 0 once a read has seen the timer expired. */
    uint8_t start, shift;
    uint8_t direction;
    uint8_t joysticks, switches; /* The ports' pins: a pressed input is low. */
    uint8_t unused[3];
} riot;

ES_INLINE uint32_t riot_elapsed(const riot *chip, uint32_t cycle) {
    return cycle - chip->written - 1;
}

ES_INLINE uint32_t riot_duration(const riot *chip) { return (uint32_t)chip->start << chip->shift; }

ES_INLINE uint8_t riot_timer(riot *chip, uint32_t cycle) {
    uint32_t elapsed = riot_elapsed(chip, cycle), duration = riot_duration(chip);
    if (elapsed > duration && !chip->offset)
        chip->offset = elapsed + 1 - duration;
    return (uint8_t)(chip->start - (elapsed >> chip->shift) - (chip->offset ? chip->offset : 1));
}

ES_INLINE uint8_t riot_read(riot *chip, uint32_t address, uint32_t cycle) {
    if ((address & 5) == 4)
        return riot_timer(chip, cycle);
    if (address & 4)
        return riot_elapsed(chip, cycle) >= riot_duration(chip) && !chip->offset ? 0x80 : 0;
    if (address & 1)
        return address & 2 ? 0 : chip->direction;
    return address & 2 ? chip->switches : chip->joysticks;
}

ES_INLINE void riot_write(riot *chip, uint32_t address, uint8_t value, uint32_t cycle) {
    static const uint8_t shifts[] = {0, 3, 6, 10};
    if ((address & 7) == 1)
        chip->direction = value;
    if ((address & 0x14) == 0x14) {
        chip->start = value;
        chip->shift = shifts[address & 3];
        chip->written = cycle;
        chip->offset = 0;
    }
}

#endif
