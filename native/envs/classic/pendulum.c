/* Pendulum-v1: swing a pendulum upright with too little torque to lift it directly. */
#include "canvas.h"
#include "classic.h"
#include "trig.h"

#define MAX_SPEED 8.0
#define MAX_TORQUE 2.0
#define DT 0.05

/* SINE is sin(THETA), kept from the last observation to save computing it twice. */
enum { THETA, THETA_DOT, SINE, COLUMNS, STATE_SIZE = SINE, OBS_SIZE = 3 };
enum { GRAVITY };
enum { SIDE = 500 };

static const double obs_low[] = {-1, -1, -MAX_SPEED}, obs_high[] = {1, 1, MAX_SPEED};
static const double state_low[] = {-MAX_ANGLE, -MAX_SPEED}, state_high[] = {MAX_ANGLE, MAX_SPEED};

ES_INLINE void advance(int count, column *restrict state, const float *restrict action,
                       double gravity, float *restrict reward) {
    for (int i = 0; i < count; i++) {
        double torque = clip(action[i], -MAX_TORQUE, MAX_TORQUE);
        double tilt = wrap_angle(state[THETA][i]), speed = state[THETA_DOT][i];
        reward[i] = (float)-(tilt * tilt + 0.1 * (speed * speed) + 0.001 * (torque * torque));
        speed += (1.5 * gravity * state[SINE][i] + 3 * torque) * DT;
        state[THETA_DOT][i] = clip(speed, -MAX_SPEED, MAX_SPEED);
        state[THETA][i] += state[THETA_DOT][i] * DT;
    }
}

ES_INLINE void observe(column *restrict state, int lane, float *restrict row) {
    trig rod = sine_cosine(state[THETA][lane]);
    state[SINE][lane] = rod.sin;
    row[0] = (float)rod.cos;
    row[1] = (float)rod.sin;
    row[2] = (float)state[THETA_DOT][lane];
}

ES_INLINE void step_lanes(es_block *block) {
    column *state = block->state;
    float *obs = block->obs[0];
    int count = block->count;
    advance(count, state, block->box_action, block->options[GRAVITY].number, block->reward);
    for (int i = 0; i < count; i++)
        observe(state, i, obs + OBS_SIZE * i);
}

ES_VECTORIZE(step_block, step_lanes)

static void put(es_env *env, int32_t value, const void *in) {
    (void)value;
    write_lane(env, STATE_SIZE, in);
    observe(env->state, env->lane, env->obs[0]);
}

static void get(const es_env *env, int32_t value, void *out) {
    (void)value;
    read_lane(env, STATE_SIZE, out);
}

static void reset(es_env *env) {
    double state[STATE_SIZE];
    state[THETA] = es_uniform(env->rng, -PI, PI);
    state[THETA_DOT] = es_uniform(env->rng, -1, 1);
    put(env, 0, state);
}

/* The angle is never wrapped, so play can carry it past what put takes. */
static const char *check_state(const es_env *env) {
    static const double low[] = {-1e3 * MAX_ANGLE, -MAX_SPEED, -MAX_SINE};
    static const double high[] = {1e3 * MAX_ANGLE, MAX_SPEED, MAX_SINE};
    return check_lane(env, COLUMNS, low, high, OBS_SIZE, obs_low, obs_high);
}

static void render(const es_env *env, uint8_t *rgb) {
    double state[STATE_SIZE];
    read_lane(env, STATE_SIZE, state);
    point pivot = {SIDE / 2, SIDE / 2};
    canvas picture = blank_canvas(rgb, SIDE, SIDE, PAPER);
    draw_line(picture, pivot, point_toward(pivot, -state[THETA], 0.4 * SIDE), 14, RED);
    draw_disc(picture, pivot, 7, INK);
}

ES_EXPORT(.name = "Pendulum-v1", .summary = "Swing a pendulum upright",
          .spec = {.obs = {FLOAT_OBS(OBS_SIZE, obs_low, obs_high)},
                   .actions = {.size = 1, .low = -MAX_TORQUE, .high = MAX_TORQUE},
                   .max_episode_steps = 200,
                   .state_size = COLUMNS * sizeof(double),
                   .values = {STATE_VALUE(STATE_SIZE, state_low, state_high)},
                   .render_height = SIDE,
                   .render_width = SIDE},
          .options = {{.name = "g",
                       .number = 10,
                       .min = -1e6,
                       .max = 1e6,
                       .help = "Acceleration of gravity"}},
          .reset = reset, .step_block = step_block, .get = get, .put = put, .render = render,
          .plain_state = true, .check_state = check_state);
