/* The valley that both mountain cars drive in: everything but their engines and rewards. The file
 * that includes this defines GOAL, the position of the flag. */
#ifndef ENVS_MOUNTAIN_H
#define ENVS_MOUNTAIN_H

#include "canvas.h"
#include "classic.h"
#include "trig.h"

#define MIN_POSITION (-1.2)
#define MAX_POSITION 0.6
#define MAX_SPEED 0.07
#define GRAVITY 0.0025

enum { POSITION, VELOCITY, COLUMNS };
enum { GOAL_VELOCITY };
enum { HEIGHT = 400, WIDTH = 600 };

/* All four round outward to float32, so they bound the state as well as the observation. */
static const double lows[] = {(float)MIN_POSITION, (float)-MAX_SPEED};
static const double highs[] = {(float)MAX_POSITION, (float)MAX_SPEED};

ES_INLINE void observe(column *restrict state, int lane, float *restrict row) {
    row[POSITION] = (float)state[POSITION][lane];
    row[VELOCITY] = (float)state[VELOCITY][lane];
}

static void put(es_env *env, int32_t value, const void *in) {
    (void)value;
    write_lane(env, COLUMNS, in);
    observe(env->state, env->lane, env->obs[0]);
}

static void get(const es_env *env, int32_t value, void *out) {
    (void)value;
    read_lane(env, COLUMNS, out);
}

static void reset(es_env *env) { put(env, 0, (double[]){es_uniform(env->rng, -0.6, -0.4), 0}); }

static const char *check_state(const es_env *env) {
    return check_lane(env, COLUMNS, lows, highs, COLUMNS, lows, highs);
}

static point on_road(double position) {
    const double scale = WIDTH / (MAX_POSITION - MIN_POSITION);
    return (point){(position - MIN_POSITION) * scale,
                   HEIGHT - (0.45 * sin(3 * position) + 0.55) * scale};
}

static void render(const es_env *env, uint8_t *rgb) {
    canvas picture = blank_canvas(rgb, HEIGHT, WIDTH, PAPER);
    for (int x = 0; x < WIDTH; x++) {
        point road = on_road(MIN_POSITION + (MAX_POSITION - MIN_POSITION) * x / WIDTH);
        draw_box(picture, (point){x, road.y}, (point){x + 1, HEIGHT}, GREY);
    }
    point flag = on_road(GOAL);
    draw_box(picture, (point){flag.x, flag.y - 50}, (point){flag.x + 24, flag.y - 34}, YELLOW);
    draw_line(picture, flag, point_toward(flag, 0, 50), 1.5, INK);

    double state[COLUMNS];
    read_lane(env, COLUMNS, state);
    double up = -atan(1.35 * cos(3 * state[POSITION])), ahead = up + PI / 2;
    point axles = point_toward(on_road(state[POSITION]), up, 6), body = point_toward(axles, up, 10);
    draw_line(picture, point_toward(body, ahead, -14), point_toward(body, ahead, 14), 9, RED);
    draw_disc(picture, point_toward(axles, ahead, -12), 6, INK);
    draw_disc(picture, point_toward(axles, ahead, 12), 6, INK);
}

/* The part of ES_EXPORT that the cars share; the arguments complete the spec. */
#define MOUNTAIN_CAR(...)                                                                          \
    .spec = {.obs = {FLOAT_OBS(COLUMNS, lows, highs)},                                             \
             .state_size = COLUMNS * sizeof(double),                                               \
             .values = {STATE_VALUE(COLUMNS, lows, highs)},                                        \
             .render_height = HEIGHT,                                                              \
             .render_width = WIDTH,                                                                \
             __VA_ARGS__},                                                                         \
    .options = {{.name = "goal_velocity",                                                          \
                 .help = "The least velocity at which reaching the flag counts"}},                 \
    .reset = reset, .get = get, .put = put, .render = render, .plain_state = true,                 \
    .check_state = check_state

#endif
