/* What is known of each game: its hardware, how to start it, and how to read its score. */
#ifndef ATARI_RULES_H
#define ATARI_RULES_H

#include "controls.h"

/* How a game stands after a frame. All is zero when a reset begins to judge it. */
typedef struct standing {
    int32_t score, reward, lives, over;
    int32_t memory[5]; /* For the games that need to remember more. */
} standing;

typedef struct game game;

typedef struct rules {
    const char *name;
    uint64_t checksum;
    void (*read)(const machine *m, standing *now); /* The score, lives and ending. */
    bool (*shows_mode)(const machine *m, int mode);

    /* Numbers and ranges, as in "0,2-5". The first mode is the default. */
    const char *actions, *modes, *difficulties;
    bool modes_by_hundred; /* Each mode may have 100 to 5,000 added. */
    bool bans_fire;

    cartridge_type cartridge;
    television tv;
    controller controller;
    int32_t paddle_max;
    uint8_t difficulty_at_power_on;

    /* Mode selection: SELECT is held for `first_press` frames, and then for `press` frames at a
     * time until the mode shows. */
    uint8_t first_press, press;
    void (*select_mode)(game *g);
    struct {
        int16_t frames;
        uint8_t action;
    } start[3];

    /* The reward is the score's change, unless these say otherwise. */
    int32_t wraps_at;
    bool no_losses, at_most_one, frozen_when_over;
    /* Amends `now`, which holds what the row says and the memory so far. */
    void (*amend)(const machine *m, int mode, const standing *before, standing *now);
    bool keeps_lives; /* Other games have 0 when they are over. */
} rules;

/* NULL if there is no such game. The name is that of ale-py's ROM file. */
const rules *rules_find(const char *name);
uint64_t rom_checksum(const uint8_t *rom, size_t size);
bool is_listed(const char *list, int number);
bool rules_have_mode(const rules *r, int mode);
void rules_judge(const rules *r, const machine *m, int mode, standing *s);

#endif
