/* ConnectFour-v0: two seats drop stones into seven columns, and four in a line wins. */
#include <string.h>

#include "canvas.h"
#include "envserver.h"

enum { ROWS = 6, COLUMNS = 7, CELLS = ROWS * COLUMNS, TILE = 64 };
enum { FIRST_SEAT_WINS, DRAWS };

/* A bitboard has a byte per row, bottom row first. The eighth bit of each stays clear, so that no
 * line wraps from one row into the next. */
#define FIRST_COLUMN UINT64_C(0x010101010101)
#define FULL_BOARD (0x7f * FIRST_COLUMN)

typedef struct game {
    uint64_t stones[2]; /* By seat. */
    /* The observation, a pair of bytes per cell; swapping each pair gives the other seat's view. */
    uint16_t view[CELLS];
} game;

ES_INLINE uint64_t fours(uint64_t stones, int stride) {
    uint64_t pairs = stones & stones >> stride;
    return pairs & pairs >> 2 * stride;
}

static void reset(es_env *env) {
    memset(env->state, 0, sizeof(game));
    memset(env->obs[0], 0, 2 * CELLS);
}

static void turn_view(uint16_t *restrict view, uint8_t *restrict obs) {
    for (int i = 0; i < CELLS; i++) {
        view[i] = (uint16_t)(view[i] << 8 | view[i] >> 8);
        memcpy(obs + 2 * i, &view[i], 2);
    }
}

/* `winner` is a seat, or -1 for a draw. */
static void finish(es_env *env, int winner) {
    env->terminated = true;
    if (winner >= 0) {
        env->reward[winner] = 1;
        env->reward[1 - winner] = -1;
    }
    es_log(env->log, FIRST_SEAT_WINS, winner == 0);
    es_log(env->log, DRAWS, winner < 0);
}

static void step(es_env *env) {
    game *state = env->state;
    uint8_t *obs = env->obs[0];
    int mover = env->player, column = *env->action;
    uint64_t taken = state->stones[0] | state->stones[1], room = FIRST_COLUMN << column & ~taken;
    env->player = 1 - mover;
    turn_view(state->view, obs);
    if (!room) {
        finish(env, 1 - mover);
        return;
    }

    uint64_t stone = room & -room, own = state->stones[mover] |= stone;
    int cell = (ROWS - 1 - __builtin_ctzll(stone) / 8) * COLUMNS + column;
    ((uint8_t *)state->view)[2 * cell + 1] = 1;
    obs[2 * cell + 1] = 1;
    if (fours(own, 1) | fours(own, 7) | fours(own, 8) | fours(own, 9))
        finish(env, mover);
    else if ((taken | stone) == FULL_BOARD)
        finish(env, -1);
}

static void mask(const es_env *env, uint64_t *bits) {
    const game *state = env->state;
    *bits = (FULL_BOARD ^ state->stones[0] ^ state->stones[1]) >> 8 * (ROWS - 1);
}

static const char *check_state(const es_env *env) {
    const game *state = env->state;
    const uint8_t *view = (const uint8_t *)state->view, *obs = env->obs[0];
    uint64_t taken = state->stones[0] | state->stones[1];
    if (state->stones[0] & state->stones[1] || taken & ~FULL_BOARD || taken >> 8 & ~taken)
        return "a stone is off the board, in the air, or in another's cell";
    uint32_t wrong = 0;
    for (int i = 0; i < 2 * CELLS; i += 4) {
        uint32_t own, shown;
        memcpy(&own, view + i, 4);
        memcpy(&shown, obs + i, 4);
        wrong |= (own & 0xfefefefe) | (own ^ shown);
    }
    return wrong ? "the observation is not a picture of a board" : NULL;
}

static void render(const es_env *env, uint8_t *rgb) {
    const game *state = env->state;
    canvas picture = blank_canvas(rgb, ROWS * TILE, COLUMNS * TILE, BLUE);
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++) {
            uint64_t cell = UINT64_C(1) << (8 * row + column);
            enum colour colour = state->stones[0] & cell   ? RED
                                 : state->stones[1] & cell ? YELLOW
                                                           : PAPER;
            point centre = {(column + 0.5) * TILE, (ROWS - row - 0.5) * TILE};
            draw_disc(picture, centre, 0.4 * TILE, colour);
        }
}

ES_EXPORT(
        .name = "ConnectFour-v0", .summary = "Four in a row, for two seats",
        .spec = {.obs = {{.name = "obs", .dtype = ES_INT8, .shape = {ROWS, COLUMNS, 2}, .high = 1}},
                 .actions = {.n = COLUMNS},
                 .seats = 2,
                 .state_size = sizeof(game),
                 .log = {[FIRST_SEAT_WINS] = "first_seat_wins", [DRAWS] = "draws"},
                 .render_height = ROWS * TILE,
                 .render_width = COLUMNS * TILE},
        .reset = reset, .step = step, .mask = mask, .render = render, .plain_state = true,
        .check_state = check_state);
