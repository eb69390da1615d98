/* Catch-v0: slide a paddle under a falling ball, seen only as 84x84 pixels. */
#include <string.h>

#include "envserver.h"

enum { CELLS = 21, CELL = 4, SIDE = CELLS * CELL, FLOOR = CELLS - 1, PADDLE_CELLS = 3, ZOOM = 4 };
enum { EMPTY = 0, PADDLE = 128, BALL = 255 };
enum { CAUGHT };

/* Positions are in cells. The paddle's is that of its left end. */
typedef struct game {
    int32_t ball_row, ball_column, drift, paddle;
} game;

static void paint(es_env *env, int row, int column, uint8_t shade) {
    uint8_t *corner = (uint8_t *)env->obs[0] + CELL * (row * SIDE + column);
    for (int y = 0; y < CELL; y++)
        memset(corner + y * SIDE, shade, CELL);
}

static void reset(es_env *env) {
    game *state = env->state;
    state->ball_row = 0;
    state->ball_column = (int32_t)es_below(env->rng, CELLS);
    state->drift = (int32_t)es_below(env->rng, 3) - 1;
    state->paddle = (CELLS - PADDLE_CELLS) / 2;

    memset(env->obs[0], EMPTY, SIDE * SIDE);
    for (int i = 0; i < PADDLE_CELLS; i++)
        paint(env, FLOOR, state->paddle + i, PADDLE);
    paint(env, state->ball_row, state->ball_column, BALL);
}

/* The observation persists between steps, so only the cells that change are painted. */
static void step(es_env *env) {
    game *state = env->state;
    int32_t move = *env->action - 1, paddle = state->paddle + move;
    if (move != 0 && paddle >= 0 && paddle <= CELLS - PADDLE_CELLS) {
        paint(env, FLOOR, move > 0 ? paddle - 1 : paddle + PADDLE_CELLS, EMPTY);
        paint(env, FLOOR, move > 0 ? paddle + PADDLE_CELLS - 1 : paddle, PADDLE);
        state->paddle = paddle;
    }

    paint(env, state->ball_row, state->ball_column, EMPTY);
    int32_t heading = state->ball_column + state->drift;
    if (heading < 0 || heading >= CELLS)
        state->drift = -state->drift;
    state->ball_column += state->drift;
    state->ball_row += state->ball_row < FLOOR; /* A forged snapshot may play on from the floor. */
    paint(env, state->ball_row, state->ball_column, BALL);

    if (state->ball_row == FLOOR) {
        int32_t offset = state->ball_column - state->paddle;
        bool caught = offset >= 0 && offset < PADDLE_CELLS;
        *env->reward = caught ? 1 : -1;
        env->terminated = true;
        es_log(env->log, CAUGHT, caught);
    }
}

static const char *check_state(const es_env *env) {
    const game *state = env->state;
    if (state->ball_row < 0 || state->ball_row > FLOOR || state->ball_column < 0 ||
        state->ball_column >= CELLS || state->drift < -1 || state->drift > 1)
        return "the ball is off the screen, or too fast";
    if (state->paddle < 0 || state->paddle > CELLS - PADDLE_CELLS)
        return "the paddle is off the screen";
    return NULL;
}

static void render(const es_env *env, uint8_t *rgb) {
    const uint8_t *screen = env->obs[0];
    enum { ROW_BYTES = 3 * ZOOM * SIDE };
    for (int y = 0; y < SIDE; y++, rgb += ZOOM * ROW_BYTES) {
        for (int x = 0; x < SIDE; x++)
            memset(rgb + 3 * ZOOM * x, screen[y * SIDE + x], 3 * ZOOM);
        for (int copy = 1; copy < ZOOM; copy++)
            memcpy(rgb + copy * ROW_BYTES, rgb, ROW_BYTES);
    }
}

ES_EXPORT(.name = "Catch-v0", .summary = "Catch a falling ball, from 84x84 pixels",
          .spec = {.obs = {{.name = "obs", .dtype = ES_UINT8, .shape = {SIDE, SIDE}, .high = 255}},
                   .actions = {.n = 3},
                   .state_size = sizeof(game),
                   .log = {[CAUGHT] = "caught"},
                   .render_height = ZOOM * SIDE,
                   .render_width = ZOOM * SIDE},
          .reset = reset, .step = step, .render = render, .plain_state = true,
          .check_state = check_state);
