/* One game as ALE plays it: sticky actions, the reset sequence, and a judging after each frame. */
#ifndef ATARI_GAME_H
#define ATARI_GAME_H

#include "console.h"
#include "rules.h"

/* What the games of one pool share. */
typedef struct title {
    const rules *rules;
    model model;
    int32_t mode, difficulty;
    double stickiness;   /* The chance that a frame repeats the previous frame's action. */
    game *powered_on;    /* The start of every load. */
    game *first_episode; /* A load and a reset; NULL if they depend on the seed. */
    struct past_reset *last_reset;
} title;

/* All of a game but its console. It holds no pointers. */
typedef struct progress {
    standing standing;
    int32_t held_action;
    uint32_t frame_number, episode_frame_number;
    twister sticky;
} progress;

struct game {
    const title *title;
    int32_t mode;
    int32_t presses; /* In the last reset's menus. */
    controls controls;
    progress progress;
    console console;
};

typedef struct past_reset {
    bool valid;
    machine settled; /* A few frames into it. */
    game end;
} past_reset;

/* `mode` is -1 for the default. Returns NULL, or what is wrong. */
const char *title_open(title *t, const rules *r, const uint8_t *rom, size_t size, es_width width,
                       int mode, int difficulty, double stickiness);
void title_close(title *t);

void game_copy(game *to, const game *from);
/* To the title's mode and difficulty. */
void game_set_switches(game *g);
/* Starts afresh: as ALE's loadROM, then setMode, setDifficulty and reset_game. */
void game_load(game *g, const title *t, uint32_t seed);
void game_reset(game *g);
/* The last reset gave up on a menu that did not answer. */
bool game_is_stuck(const game *g);
/* Plays a frame, unless the game is over. The canvas and the result are console_run_frame's. */
bool game_act(game *g, action a, uint8_t *canvas, const uint8_t *palette);

/* Mode selection, for the games whose rows name these. */
void select_adventure(game *g);
void select_berzerk(game *g);
void select_double_dunk(game *g);
void select_gopher(game *g);
void select_video_cube(game *g);

#endif
