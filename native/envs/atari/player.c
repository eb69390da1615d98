#include "player.h"

#include <math.h>
#include <string.h>

/* As libstdc++ draws it, by Lemire's method. */
static uint32_t draw_below(twister *t, uint32_t n) {
    uint64_t product = (uint64_t)twister_draw(t) * n;
    for (int i = 0; (uint32_t)product < -n % n && i < TWISTER_WORDS; i++) /* Bounded, if forged. */
        product = (uint64_t)twister_draw(t) * n;
    return (uint32_t)(product >> 32);
}

static uint8_t *newest_frame(const es_env *env) {
    const arcade *a = arcade_of(env);
    return (uint8_t *)env->obs[0] + (size_t)(a->stack - 1) * a->frame_bytes;
}

/* With no exposures, the newest frame stays as it is. */
static void observe(es_env *env, const exposure *exposures, int count) {
    arcade *a = arcade_of(env);
    player *p = player_of(env);
    const progress *progress = &p->game.progress;
    if (a->shows_ram)
        memcpy(newest_frame(env), p->game.console.m.ram, a->frame_bytes);
    else if (count)
        camera_shoot(&a->camera, exposures, count, newest_frame(env));
    p->episode.lives = progress->standing.lives;
    *(int32_t *)env->info[ENV_ID] = (int32_t)env->index;
    *(int32_t *)env->info[LIVES] = p->episode.lives;
    *(uint32_t *)env->info[FRAME_NUMBER] = progress->frame_number;
    *(uint32_t *)env->info[EPISODE_FRAME_NUMBER] = progress->episode_frame_number;
}

void player_reset(es_env *env) {
    const arcade *a = arcade_of(env);
    player *p = player_of(env);
    game *g = &p->game;
    if (env->game_goes_on)
        return;
    if (env->seed || !p->loaded) {
        uint64_t wide = env->seed ? *env->seed : es_random(env->rng);
        uint32_t seed = (uint32_t)(wide >> 32 ? es_hash(wide) : wide);
        twister_seed(&p->episode.noops, seed);
        game_load(g, &a->title, seed);
        p->loaded = true;
    } else {
        game_reset(g);
    }
    if (a->fires_first)
        game_act(g, FIRE, NULL, NULL);
    int32_t noops = (int32_t)draw_below(&p->episode.noops, (uint32_t)a->noop_max) - a->fires_first;
    for (; noops > 0 && !game_is_stuck(g); noops--) {
        game_act(g, NOOP, NULL, NULL);
        if (g->progress.standing.over)
            game_reset(g);
    }
    if (game_is_stuck(g))
        env->error = "the game's menu does not answer; lower repeat_action_probability, or reset "
                     "with a seed if you have changed its RAM";
    p->episode.frames = 0;
    screen_clear(&p->earlier);
    memset(env->obs[0], 0, (size_t)(a->stack - 1) * a->frame_bytes);
    observe(env, &(exposure){console_screen(&g->console), false}, 1);
}

static bool lost_life(const player *p) {
    int32_t lives = p->game.progress.standing.lives;
    return lives > 0 && lives < p->episode.lives;
}

static bool has_ended(const arcade *a, const player *p) {
    return p->game.progress.standing.over || p->episode.frames >= a->max_frames ||
           (a->episodic_life && !p->episode.whole_games && lost_life(p));
}

/* Plays the step's frames, adding up their rewards. Returns how many screens there are to pool.
 *
 * A step stops at the frame that ends the episode, and ale-py does not capture that frame. It shows
 * the previous step's picture again, pooled with this step's second last frame if that was played.
 */
static int play(arcade *a, player *p, action chosen, double *reward, exposure *exposures) {
    const display *d = &a->title.model.display;
    const bool pools = a->maxpool && a->frameskip > 1 && !a->shows_ram;
    game *g = &p->game;
    if (pools) {
        screen_copy(&a->old_screens[0], console_screen(&g->console), d);
        screen_copy(&a->old_screens[1], &p->earlier, d);
    }
    for (int left = a->frameskip - 1;; left--) {
        const bool shown = left <= pools && !a->shows_ram, was_over = g->progress.standing.over;
        const int place = left == 0 && pools;
        bool drawn =
            game_act(g, chosen, shown ? a->camera.canvases[place] : NULL, a->camera.palettes[0]);
        *reward += was_over ? 0 : g->progress.standing.reward;
        p->episode.frames++;
        if (has_ended(a, p)) {
            exposures[1] = (exposure){&a->old_screens[0], false};
            exposures[2] = (exposure){&a->old_screens[1], false};
            return place ? 3 : 0;
        }
        if (left == 0) {
            exposures[place] = (exposure){console_screen(&g->console), drawn};
            return place + 1;
        }
        if (shown) {
            screen_copy(&p->earlier, console_screen(&g->console), d);
            exposures[0] = (exposure){&p->earlier, drawn};
        }
    }
}

void player_step(es_env *env) {
    arcade *a = arcade_of(env);
    player *p = player_of(env);
    exposure exposures[MAX_POOLED];
    int count = play(a, p, a->actions[*env->action], &env->score, exposures);

    const bool over = p->game.progress.standing.over, ended = has_ended(a, p);
    const bool tells_lives = a->life_loss_info || (a->episodic_life && !p->episode.whole_games);
    env->terminated = over || (tells_lives && lost_life(p));
    env->truncated = ended && !env->terminated;
    env->game_goes_on = env->terminated && !ended;
    *env->exact_reward = a->clips_rewards ? (env->score > 0) - (env->score < 0) : env->score;
    *(double *)env->info[RAW_REWARD] = env->score;
    *(bool *)env->info[GAME_OVER] = over;
    if (ended && !over && p->episode.frames < a->max_frames)
        env->score = NAN; /* episodic_life abandons the game, and one life is no score. */

    uint8_t *stack = env->obs[0];
    memmove(stack, stack + a->frame_bytes, (size_t)(a->stack - 1) * a->frame_bytes);
    observe(env, exposures, count);
}
