#include "game.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "notation.h"

enum { DETECTION_FRAMES = 60, IDLE_FRAMES = 60, SETTLING_FRAMES = 4, RESET_FRAMES = 4 };
enum { MAX_PRESSES = 20000 }; /* In one reset. ALE would press for ever. */

static bool run_frame(game *g, action a, uint8_t *canvas, const uint8_t *palette) {
    controls_press(&g->controls, &g->console.m, a);
    return console_run_frame(&g->console, canvas, palette);
}

static void judge(game *g) {
    rules_judge(g->title->rules, &g->console.m, g->mode, &g->progress.standing);
}

static void hold(game *g, action a, int frames) {
    while (frames--) {
        run_frame(g, a, NULL, NULL);
        judge(g);
    }
}

static void count_frame(progress *p) {
    p->frame_number++;
    p->episode_frame_number++;
}

bool game_act(game *g, action a, uint8_t *canvas, const uint8_t *palette) {
    progress *p = &g->progress;
    if (twister_draw(&p->sticky) * 0x1p-32 >= g->title->stickiness)
        p->held_action = (int32_t)a;
    twister_draw(&p->sticky); /* The second player's. */
    if (p->standing.over)
        return false;
    a = (action)p->held_action;
    bool drawn =
        run_frame(g, g->title->rules->bans_fire && action_fires(a) ? NOOP : a, canvas, palette);
    judge(g);
    count_frame(p);
    return drawn;
}

/* ---- The console's switches, and the games' menus. ---- */

static void press_reset(game *g) {
    hold(g, RESET, RESET_FRAMES);
    g->progress.held_action = NOOP;
}

static void press_select(game *g, int frames) {
    while (frames--)
        run_frame(g, SELECT, NULL, NULL);
    hold(g, NOOP, 1);
    count_frame(&g->progress);
}

static bool may_press(game *g) { return ++g->presses <= MAX_PRESSES; }

static bool shows_mode(const game *g) {
    return g->title->rules->shows_mode(&g->console.m, g->mode);
}

static void select_mode(game *g) {
    const rules *r = g->title->rules;
    if (r->first_press)
        press_select(g, r->first_press);
    while (!shows_mode(g) && may_press(g))
        press_select(g, r->press);
    press_reset(g);
}

static void act(game *g, action a) { game_act(g, a, NULL, NULL); }

void select_adventure(game *g) {
    while (!shows_mode(g) && may_press(g)) {
        press_select(g, 2 + twister_draw(&g->progress.sticky) % 256);
        act(g, NOOP);
    }
    press_reset(g);
}

void select_berzerk(game *g) {
    for (int i = 0; i < 20; i++)
        act(g, NOOP);
    select_mode(g);
}

static void tap(game *g, action a) {
    act(g, a);
    act(g, NOOP);
}

static void next_menu_row(game *g) {
    const machine *m = &g->console.m;
    for (int row = R(48); R(48) == row && may_press(g);)
        tap(g, DOWN);
}

/* Each bit of the mode is a row of the menu. */
void select_double_dunk(game *g) {
    static const uint8_t settings[4] = {0x08, 0x10, 0x04, 0x20};
    const machine *m = &g->console.m;
    press_select(g, 1);
    next_menu_row(g);
    for (int bit = 0; bit < 4; bit++) {
        bool wanted = g->mode >> bit & 1;
        next_menu_row(g);
        while (!(R(0) & settings[bit]) == wanted && may_press(g))
            tap(g, wanted ? RIGHT : LEFT);
    }
    press_reset(g);
    tap(g, UP_FIRE);
}

void select_gopher(game *g) {
    press_reset(g);
    select_mode(g);
}

void select_video_cube(game *g) {
    const machine *m = &g->console.m;
    const int cube = g->mode < 100 ? 1 : g->mode / 100;
    select_mode(g);
    while (BCD(31) != cube && may_press(g))
        act(g, RIGHT);
}

/* ---- Resets and loads. ---- */

static void finish_reset(game *g) {
    const rules *r = g->title->rules;
    for (int i = SETTLING_FRAMES; i < IDLE_FRAMES; i++)
        run_frame(g, NOOP, NULL, NULL);
    press_reset(g);
    g->progress.standing = (standing){0};
    if (r->select_mode)
        r->select_mode(g);
    else if (r->press)
        select_mode(g);
    press_reset(g);
    for (size_t i = 0; i < sizeof r->start / sizeof *r->start; i++)
        hold(g, r->start[i].action, r->start[i].frames);
}

static bool repeats(const game *g, const past_reset *past) {
    return past->valid && g->mode == past->end.mode &&
           g->controls.difficulty == past->end.controls.difficulty &&
           !memcmp(&g->console.m, &past->settled, sizeof past->settled);
}

static void repeat(game *g, const game *end) {
    g->controls = end->controls;
    g->progress.standing = end->progress.standing;
    g->progress.held_action = end->progress.held_action;
    g->progress.episode_frame_number = end->progress.episode_frame_number;
    g->progress.frame_number += end->progress.episode_frame_number;
    console_imitate(&g->console, &end->console);
}

/* Most games wipe the machine as they start. If it then equals that of the worker's last reset, so
 * does all that follows, unless that drew random numbers or left older pixels on a screen. */
void game_reset(game *g) {
    past_reset *past = g->title->last_reset;
    g->presses = 0;
    g->progress.episode_frame_number = 0;
    g->controls.paddle = paddle_middle(&g->controls);
    console_reset(&g->console);
    for (int i = 0; i < SETTLING_FRAMES; i++)
        run_frame(g, NOOP, NULL, NULL);
    if (repeats(g, past)) {
        repeat(g, &past->end);
        return;
    }
    const twister sticky = g->progress.sticky;
    past->settled = g->console.m;
    finish_reset(g);
    game_copy(&past->end, g);
    past->valid = !memcmp(&sticky, &g->progress.sticky, sizeof sticky) && !game_is_stuck(g) &&
                  console_is_redrawn(&g->console);
}

bool game_is_stuck(const game *g) { return g->presses > MAX_PRESSES; }

void game_copy(game *to, const game *from) {
    memcpy(to, from, offsetof(game, console));
    to->console.random = from->console.random;
    console_imitate(&to->console, &from->console);
}

void game_set_switches(game *g) {
    g->mode = g->title->mode;
    g->controls.difficulty = g->title->difficulty;
}

void game_load(game *g, const title *t, uint32_t seed) {
    game_copy(g, t->first_episode ? t->first_episode : t->powered_on);
    twister_seed(&g->progress.sticky, seed);
    if (t->first_episode)
        return;
    game_reset(g);
    game_set_switches(g);
    game_reset(g);
}

/* ALE first runs every ROM as NTSC for a second, to tell its format. */
static void power_on(game *g, title *t) {
    const rules *r = t->rules;
    television *tv = &t->model.display.tv;
    if (tv->pal)
        *tv = (television){r->tv.first_line, 210, false, r->tv.hides_hmove};
    g->title = t;
    g->mode = atoi(r->modes);
    g->controls = (controls){r->controller, r->difficulty_at_power_on, 0, 0};
    console_power_on(&g->console, &t->model);
    console_reset(&g->console);
    for (int i = 0; i < DETECTION_FRAMES; i++)
        run_frame(g, NOOP, NULL, NULL);
    *tv = r->tv;
    g->controls = (controls){r->controller, 0, 0, r->paddle_max};
    console_reset(&g->console);
}

/* ALE keeps the chance as text, of six digits. */
static double as_ale_keeps(double chance) {
    char text[32];
    snprintf(text, sizeof text, "%g", (double)(float)chance);
    return strtof(text, NULL);
}

const char *title_open(title *t, const rules *r, const uint8_t *rom, size_t size, es_width width,
                       int mode, int difficulty, double stickiness) {
    *t = (title){.rules = r,
                 .mode = mode < 0 ? atoi(r->modes) : mode,
                 .difficulty = difficulty,
                 .stickiness = as_ale_keeps(stickiness)};
    const char *error = model_open(&t->model, &r->tv, width, r->cartridge, rom, size);
    if (error)
        return error;
    t->last_reset = calloc(1, sizeof *t->last_reset);
    t->powered_on = calloc(2, sizeof(game));
    if (!t->last_reset || !t->powered_on) {
        title_close(t);
        return "there is not enough memory";
    }
    power_on(t->powered_on, t);
    game *trial = t->powered_on + 1;
    twister unused;
    twister_seed(&unused, 0);
    game_load(trial, t, 0);
    if (!memcmp(&unused, &trial->progress.sticky, sizeof unused))
        t->first_episode = trial;
    return NULL;
}

void title_close(title *t) {
    free(t->powered_on);
    free(t->last_reset);
    model_close(&t->model);
}
