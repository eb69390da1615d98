/* An env's state as bytes: a fixed head, then three pictures. Whoever sends one may have forged it.
 */
#include <string.h>

#include "palettes.h"
#include "player.h"

enum {
    LAYOUT = 1
}; /* Raise it with any change to `saved` or its parts, and keep reading the old. */
enum { PICTURES = 3, MAX_FIGURE = 1 << 29 };

typedef struct saved {
    uint64_t checksum; /* The ROM's. */
    uint16_t layout, loaded;
    int32_t paddle;
    machine machine;
    twister random;
    progress progress;
    episode episode;
} saved;

static size_t picture_size(const arcade *a) {
    return (size_t)a->title.model.display.tv.height * WIDTH;
}

static screen *picture(player *p, int i) {
    return i < 2 ? &p->game.console.screens[i] : &p->earlier;
}

size_t player_save(const es_env *env, void *out) {
    const arcade *a = arcade_of(env);
    player *p = player_of(env);
    const size_t size = sizeof(saved) + PICTURES * picture_size(a);
    if (!out)
        return size;
    saved *s = memset(out, 0, sizeof *s);
    s->checksum = a->title.rules->checksum;
    s->layout = LAYOUT;
    s->loaded = p->loaded;
    s->paddle = p->game.controls.paddle;
    memcpy(&s->machine, &p->game.console.m, sizeof s->machine);
    s->random = p->game.console.random;
    s->progress = p->game.progress;
    s->episode = p->episode;
    for (int i = 0; i < PICTURES; i++)
        screen_show(picture(p, i), &a->title.model.display, palettes.identity,
                    (uint8_t *)(s + 1) + (size_t)i * picture_size(a));
    return size;
}

/* Small enough that no rule's arithmetic can overflow. */
static bool is_modest(int32_t figure) { return figure > -MAX_FIGURE && figure < MAX_FIGURE; }

static bool is_sound(const saved *s, const arcade *a) {
    const standing *standing = &s->progress.standing;
    for (size_t i = 0; i < sizeof standing->memory / sizeof *standing->memory; i++)
        if (!is_modest(standing->memory[i]))
            return false;
    return is_modest(standing->score) && is_modest(s->paddle) && s->episode.frames < INT32_MAX &&
           (uint32_t)s->progress.held_action < ACTIONS &&
           machine_is_sound(&s->machine, &a->title.model);
}

const char *player_load(es_env *env, const void *in, size_t size) {
    const arcade *a = arcade_of(env);
    const saved *s = in;
    player *p = player_of(env);
    if (size != player_save(env, NULL) || s->checksum != a->title.rules->checksum)
        return "the state is not one of this game's";
    if (s->layout != LAYOUT)
        return "the state is of another version of envserver";
    if (!is_sound(s, a))
        return "the state is damaged: no console can be in it";
    game_set_switches(&p->game);
    p->loaded = s->loaded;
    p->game.controls.paddle = s->paddle;
    memcpy(&p->game.console.m, &s->machine, sizeof s->machine);
    p->game.console.random = s->random;
    p->game.progress = s->progress;
    p->episode = s->episode;
    p->episode.whole_games &= a->episodic_life;
    for (int i = 0; i < PICTURES; i++)
        screen_set(picture(p, i), &a->title.model.display,
                   (const uint8_t *)(s + 1) + (size_t)i * picture_size(a));
    return NULL;
}
