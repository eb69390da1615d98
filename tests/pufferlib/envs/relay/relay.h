/* An env in the style of PufferLib 4.0. Each agent adds its first action to a total of its own,
 * and observes: that total, the tick, a random number, the shared bonus, and the stride. */
#include <stdlib.h>

#include "raylib.h"

typedef struct Log {
    float length, n, total;
} Log;

typedef struct Relay {
    Log log;
    int *observations;
    float *actions, *rewards, *terminals;
    unsigned char *action_mask;
    unsigned rng;
    int num_agents, tick, horizon, stride, bonus;
    const int *table;
} Relay;

static const Color INK = RAYWHITE;

static void observe(Relay *env) {
    for (int agent = 0; agent < env->num_agents; agent++) {
        int *row = env->observations + 5 * agent;
        row[1] = env->tick;
        row[2] = rand_r(&env->rng);
        row[3] = env->table[0] + env->bonus;
        row[4] = env->stride;
        for (int choice = 0; choice < 6; choice++) /* Only the first part's 3 comes and goes. */
            env->action_mask[6 * agent + choice] = choice != 3 || env->tick % 2;
    }
}

static inline void c_reset(Relay *env) {
    env->tick = 0;
    for (int agent = 0; agent < env->num_agents; agent++)
        env->observations[5 * agent] = 0;
    observe(env);
}

/* Agent 0 ends the game with its second action. At the horizon it restarts without a word. */
void c_step(Relay *env) {
    env->tick++;
    for (int agent = 0; agent < env->num_agents; agent++) {
        env->observations[5 * agent] += env->stride * (int)env->actions[2 * agent];
        env->rewards[agent] += env->actions[2 * agent];
        env->actions[2 * agent] = -1;
    }
    bool won = env->actions[1] == 1;
    for (int agent = 0; won && agent < env->num_agents; agent++)
        env->terminals[agent] = 1;
    if (won || env->tick == env->horizon) {
        env->log.length += (float)env->tick;
        env->log.total += (float)env->observations[0];
        env->log.n++;
        c_reset(env);
    } else {
        observe(env);
    }
}

void c_render(Relay *env) {
    InitWindow(80, 80, "relay");
    DrawText(TextFormat("%d", env->tick), 0, 0, 20, Fade(INK, 0.5f));
}

void c_close(Relay *env) {
    (void)env;
    if (IsWindowReady())
        CloseWindow();
}
