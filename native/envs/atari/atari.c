/* The Atari 2600 games as one env: its options, spaces and hooks. player.h has the dataflow. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "palettes.h"
#include "player.h"
#include "width.h"

// clang-format off
enum option {
    GAME, ROM_PATH, ANY_ROM, MODE, DIFFICULTY, STICKINESS, FRAMESKIP, MAX_FRAMES, ALL_ACTIONS,
    OBS_TYPE, HEIGHT, COLUMNS, GREY, STACK_SIZE, MAXPOOL, NOOP_MAX, FIRE_RESET, EPISODIC_LIFE,
    LIFE_LOSS_INFO, CLIPPING, CONTINUOUS
};
// clang-format on

enum value { RAM_VALUE, SCREEN_VALUE, WHOLE_GAMES_VALUE };

static _Thread_local char message[1024];
#define SAY(...) (snprintf(message, sizeof message, __VA_ARGS__), message)

static const char *check_options(const es_value *options, const rules *r) {
    const int mode = (int)options[MODE].number, difficulty = (int)options[DIFFICULTY].number;
    if (mode >= 0 && !rules_have_mode(r, mode))
        return SAY("this game has no mode %d; it has %s%s", mode, r->modes,
                   r->modes_by_hundred ? ", plus 100 times a cube's number up to 50" : "");
    if (difficulty >= 0 && !is_listed(r->difficulties, difficulty))
        return SAY("this game has no difficulty %d; it has %s", difficulty, r->difficulties);
    if (strcmp(options[OBS_TYPE].text, "screen") && strcmp(options[OBS_TYPE].text, "ram"))
        return "obs_type is \"screen\" or \"ram\"; for colour, give grayscale=False";
    if (options[CONTINUOUS].number)
        return "continuous actions are not built in; write gym: before the id, for ale-py's own "
               "env";
    return NULL;
}

static const char *open_title(title *t, const es_value *options, const rules *r, es_width width) {
    const char *path = options[ROM_PATH].text;
    uint8_t rom[MAX_ROM + 1];
    FILE *file = fopen(path, "rb");
    if (!file)
        return SAY("cannot read the ROM %s: %s; reinstall ale-py", path, strerror(errno));
    size_t size = fread(rom, 1, sizeof rom, file);
    fclose(file);
    if (rom_checksum(rom, size) != r->checksum && !options[ANY_ROM].number)
        return SAY("%s is not the ROM that ale-py 0.12 has for this game, so the game's rules may "
                   "not fit it; reinstall ale-py, or write gym: before the id",
                   path);
    return title_open(t, r, rom, size, width, (int)options[MODE].number,
                      options[DIFFICULTY].number < 0 ? 0 : (int)options[DIFFICULTY].number,
                      options[STICKINESS].number);
}

static void read_options(arcade *a, const es_value *options) {
    const rules *r = a->title.rules;
    a->frameskip = (int32_t)options[FRAMESKIP].number;
    a->max_frames = (int32_t)options[MAX_FRAMES].number;
    a->stack = (int32_t)options[STACK_SIZE].number;
    a->noop_max = options[NOOP_MAX].number ? (int32_t)options[NOOP_MAX].number : 1;
    a->shows_ram = !strcmp(options[OBS_TYPE].text, "ram");
    a->maxpool = options[MAXPOOL].number;
    a->episodic_life = options[EPISODIC_LIFE].number;
    a->life_loss_info = options[LIFE_LOSS_INFO].number;
    a->clips_rewards = options[CLIPPING].number;
    for (action each = NOOP; each < ACTIONS; each++) {
        bool legal = !(r->bans_fire && action_fires(each));
        if (options[ALL_ACTIONS].number ? !legal : !is_listed(r->actions, (int)each))
            continue;
        a->actions[a->action_count++] = (uint8_t)each;
        a->fires_first |= each == FIRE && options[FIRE_RESET].number;
    }
}

static void describe(arcade *a, const es_value *options, es_spec *spec) {
    const display *d = &a->title.model.display;
    const int32_t height = options[HEIGHT].number ? (int32_t)options[HEIGHT].number : d->tv.height;
    const int32_t width = options[COLUMNS].number ? (int32_t)options[COLUMNS].number : WIDTH;
    const bool grey = options[GREY].number;
    camera_prepare(&a->camera, d, grey, height, width);
    const int32_t picture[ES_MAX_DIMS] = {a->stack, height, width, grey ? 0 : 3};
    const int32_t ram[ES_MAX_DIMS] = {a->stack, 128};
    memcpy(spec->obs[0].shape, a->shows_ram ? ram : picture, sizeof ram);
    a->frame_bytes = (size_t)(a->shows_ram ? 128 : height * width * a->camera.channels);
    spec->frame_stack = a->stack;
    if (a->episodic_life)
        spec->values[WHOLE_GAMES_VALUE] = (es_field){.name = "whole_games", .dtype = ES_BOOL};
    spec->actions.n = a->action_count;
    spec->render_height = spec->values[SCREEN_VALUE].shape[0] = d->tv.height;
}

static const char *setup(const es_value *options, es_spec *spec, void **shared) {
    const rules *r = rules_find(options[GAME].text);
    if (!r)
        return "there is no such game; open an id such as ALE/Pong-v5";
    const char *error = check_options(options, r);
    if (error)
        return error;
    arcade *a = aligned_alloc(_Alignof(arcade), sizeof *a);
    if (!a)
        return "there is not enough memory";
    memset(a, 0, offsetof(arcade, camera.canvases)); /* Pages that stay untouched cost nothing. */
    if ((error = open_title(&a->title, options, r, es_pick_width()))) {
        free(a);
        return error;
    }
    read_options(a, options);
    describe(a, options, spec);
    *shared = a;
    return NULL;
}

static void teardown(void *shared) {
    title_close(&((arcade *)shared)->title);
    free(shared);
}

/* Not zeroed: most of a player is room for pixels, which few games ever touch. */
static const char *init(es_env *env) {
    player *p = *(player **)env->state = malloc(sizeof *p);
    if (!p)
        return "there is not enough memory";
    p->loaded = false;
    p->episode = (episode){0};
    game_copy(&p->game, arcade_of(env)->title.powered_on);
    screen_clear(&p->earlier);
    return NULL;
}

static void close_env(es_env *env) { free(player_of(env)); }

static void get(const es_env *env, int32_t value, void *out) {
    const console *c = &player_of(env)->game.console;
    if (value == RAM_VALUE)
        memcpy(out, c->m.ram, sizeof c->m.ram);
    else if (value == WHOLE_GAMES_VALUE)
        *(bool *)out = player_of(env)->episode.whole_games;
    else
        screen_show(console_screen(c), &c->model->display, palettes.identity, out);
}

static void put(es_env *env, int32_t value, const void *in) {
    player *p = player_of(env);
    const arcade *a = arcade_of(env);
    if (value == WHOLE_GAMES_VALUE) {
        p->episode.whole_games = *(const uint8_t *)in;
        return;
    }
    memcpy(p->game.console.m.ram, in, sizeof p->game.console.m.ram);
    if (a->shows_ram)
        memcpy((uint8_t *)env->obs[0] + (size_t)(a->stack - 1) * a->frame_bytes, in,
               a->frame_bytes);
}

static void render(const es_env *env, uint8_t *rgb) {
    camera_render(&arcade_of(env)->camera, console_screen(&player_of(env)->game.console), rgb);
}

// clang-format off
#define WHOLE(name, value, min, max, help) {name, ES_INTEGER, value, min, max, NULL, 0, help, {0}}
#define SWITCH(name, value, help) WHOLE(name, value, 0, 1, help)

ES_EXPORT(
    .name = "atari", .summary = "An Atari 2600 game, exactly as ale-py's vector env plays it",
    .options = {
        [GAME] = {.name = "game", .kind = ES_STRING, .text = ""},
        [ROM_PATH] = {.name = "rom", .kind = ES_STRING, .text = ""},
        [ANY_ROM] = SWITCH("any_rom", 0, "run a ROM that is not the game's"),
        [MODE] = WHOLE("mode", -1, -1, 9999, "the game's variant; -1 for its default"),
        [DIFFICULTY] = WHOLE("difficulty", -1, -1, 3, "the console's switches; -1 for both at B"),
        [STICKINESS] = {.name = "repeat_action_probability", .number = 0.25, .max = 1,
                        .help = "the chance that a frame repeats the previous frame's action"},
        [FRAMESKIP] = WHOLE("frameskip", 4, 1, 10000, "frames in a step"),
        [MAX_FRAMES] = WHOLE("max_num_frames_per_episode", 108000, 1, INT32_MAX, "the time limit"),
        [ALL_ACTIONS] = SWITCH("full_action_space", 0, "all legal actions, not only the useful"),
        [OBS_TYPE] = {.name = "obs_type", .kind = ES_STRING, .text = "screen",
                      .help = "screen or ram"},
        [HEIGHT] = WHOLE("img_height", 84, 0, MAX_SIDE, "a frame's rows; 0 for the screen's own"),
        [COLUMNS] = WHOLE("img_width", 84, 0, MAX_SIDE, "a frame's columns; 0 for the screen's"),
        [GREY] = SWITCH("grayscale", 1, "grey frames, not RGB"),
        [STACK_SIZE] = WHOLE("stack_num", 4, 1, 256, "frames in an observation"),
        [MAXPOOL] = SWITCH("maxpool", 1, "show the maximum of a step's last two frames"),
        [NOOP_MAX] = WHOLE("noop_max", 30, 0, 10000, "a reset idles for fewer frames than this"),
        [FIRE_RESET] = SWITCH("use_fire_reset", 1, "a reset presses FIRE"),
        [EPISODIC_LIFE] = SWITCH("episodic_life", 0, "a lost life ends the game"),
        [LIFE_LOSS_INFO] = SWITCH("life_loss_info", 0, "a lost life sets terminated, and play goes on"),
        [CLIPPING] = SWITCH("reward_clipping", 1, "clip each step's reward to -1, 0 or 1"),
        [CONTINUOUS] = SWITCH("continuous", 0, "not supported"),
    },
    .spec = {
        .obs = {{.name = "obs", .dtype = ES_UINT8, .high = 255}},
        .state_size = sizeof(player *),
        .values = {
            [RAM_VALUE] = {.name = "ram", .dtype = ES_UINT8, .shape = {128}},
            [SCREEN_VALUE] = {.name = "screen", .dtype = ES_UINT8, .shape = {0, WIDTH},
                              .read_only = true},
        },
        .info = {
            [ENV_ID] = {.name = "env_id", .dtype = ES_INT32},
            [LIVES] = {.name = "lives", .dtype = ES_INT32},
            [FRAME_NUMBER] = {.name = "frame_number", .dtype = ES_INT32},
            [EPISODE_FRAME_NUMBER] = {.name = "episode_frame_number", .dtype = ES_INT32},
            [RAW_REWARD] = {.name = "raw_reward", .dtype = ES_FLOAT64, .step_only = true},
            [GAME_OVER] = {.name = "game_over", .dtype = ES_BOOL, .step_only = true},
        },
        .render_width = WIDTH, .plain_seeds = true, .keeps_score = true,
        .exact_rewards = true, /* A score that wraps can be too large for float32. */
    },
    .setup = setup, .init = init, .close = close_env, .reset = player_reset, .step = player_step,
    .get = get, .put = put, .render = render, .save = player_save, .load = player_load,
    .teardown = teardown);
// clang-format on
