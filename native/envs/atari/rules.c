#include "rules.h"

#include <stdlib.h>

#include "game.h"
#include "special_rules.h"

#define NTSC(first_line, height) .tv = {first_line, height, false, false}
#define NTSC_WITHOUT_BARS .tv = {34, 210, false, true}
#define PAL .tv = {34, 250, true, false}
#define STANDARD NTSC(34, 210)

#define GAME(name, checksum, the_score, the_lives, is_over, the_mode_shows, ...)                   \
    static void read_##name(const machine *m, standing *now) {                                     \
        now->score = the_score;                                                                    \
        now->lives = the_lives;                                                                    \
        now->over = (bool)(is_over);                                                               \
        (void)m;                                                                                   \
    }                                                                                              \
    static bool name##_shows_mode(const machine *m, int mode) {                                    \
        (void)m, (void)mode;                                                                       \
        return the_mode_shows;                                                                     \
    }
#include "games.def"
#undef GAME

static const rules games[] = {
#define GAME(name, checksum, the_score, the_lives, is_over, the_mode_shows, ...)                   \
    {#name, checksum, read_##name, name##_shows_mode, __VA_ARGS__},
#include "games.def"
};

const rules *rules_find(const char *name) {
    for (size_t i = 0; i < sizeof games / sizeof *games; i++)
        if (!strcmp(games[i].name, name))
            return &games[i];
    return NULL;
}

/* FNV-1a. */
uint64_t rom_checksum(const uint8_t *rom, size_t size) {
    uint64_t sum = 0xcbf29ce484222325u;
    for (size_t i = 0; i < size; i++)
        sum = (sum ^ rom[i]) * 0x100000001b3u;
    return sum;
}

bool is_listed(const char *list, int number) {
    for (char *end;; list = end + 1) {
        long first = strtol(list, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        if (number >= first && number <= last)
            return true;
        if (!*end)
            return false;
    }
}

bool rules_have_mode(const rules *r, int mode) {
    return is_listed(r->modes, r->modes_by_hundred && mode < 5100 ? mode % 100 : mode);
}

void rules_judge(const rules *r, const machine *m, int mode, standing *s) {
    const standing before = *s;
    r->read(m, s);
    s->reward = s->score - before.score;
    if (s->reward < 0)
        s->reward = r->no_losses ? 0 : s->reward + r->wraps_at;
    if (r->at_most_one && s->reward > 1)
        s->reward = 1;
    if (r->amend)
        r->amend(m, mode, &before, s);
    if (s->over && r->frozen_when_over) {
        s->score = before.score;
        s->reward = 0;
    }
    if (s->over && !r->keeps_lives)
        s->lives = 0;
}
