/* One env, as ale-py's vector env has it: frame skipping, no-op starts and a stack of frames.
 *
 * action -> game (sticky actions, rules) -> console (CPU, events) -> screens -> camera -> stack */
#ifndef ATARI_PLAYER_H
#define ATARI_PLAYER_H

#include "camera.h"
#include "game.h"

enum info_field { ENV_ID, LIVES, FRAME_NUMBER, EPISODE_FRAME_NUMBER, RAW_REWARD, GAME_OVER };

/* What the envs of a worker share. */
typedef struct arcade {
    title title;
    int32_t frameskip, max_frames, stack, noop_max;
    bool shows_ram, maxpool, fires_first, episodic_life, life_loss_info, clips_rewards;
    int32_t action_count;
    uint8_t actions[ACTIONS];
    size_t frame_bytes;
    screen old_screens[2]; /* During a step: those that the previous step pooled. */
    camera camera;
} arcade;

/* It holds no pointers. */
typedef struct episode {
    int32_t frames;      /* Played by its steps. */
    int32_t lives;       /* When the last step ended. */
    int32_t whole_games; /* Not 0: episodic_life is set aside. */
    twister noops;
} episode;

typedef struct player {
    bool loaded;
    episode episode;
    game game;
    screen earlier; /* What the last observation pooled with the console's screen. */
} player;

ES_INLINE arcade *arcade_of(const es_env *env) { return (arcade *)env->shared; }
ES_INLINE player *player_of(const es_env *env) { return *(player **)env->state; }

void player_reset(es_env *env);
void player_step(es_env *env);

/* saving.c */
size_t player_save(const es_env *env, void *out);
const char *player_load(es_env *env, const void *in, size_t size);

#endif
