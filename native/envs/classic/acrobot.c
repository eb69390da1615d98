/* Acrobot-v1: swing the tip of two hanging links above a line, with torque at the elbow only. */
#include "canvas.h"
#include "classic.h"
#include "trig.h"

#define GRAVITY 9.8
#define DT 0.2
#define MAX_SPEED_1 (4 * PI)
#define MAX_SPEED_2 (9 * PI)

/* The sines and cosines of the two angles serve both the observation and the next step. */
enum { THETA_1, THETA_2, SPEED_1, SPEED_2, COS_1, SIN_1, COS_2, SIN_2, COLUMNS };
enum { STATE_SIZE = 4, OBS_SIZE = 6, SIDE = 500 };

/* The speeds round up to float32, so put accepts whatever an observation can hold. */
static const double obs_low[] = {-1, -1, -1, -1, -MAX_SPEED_1, -MAX_SPEED_2};
static const double obs_high[] = {1, 1, 1, 1, MAX_SPEED_1, MAX_SPEED_2};
static const double state_low[] = {-MAX_ANGLE, -MAX_ANGLE, (float)-MAX_SPEED_1,
                                   (float)-MAX_SPEED_2};
static const double state_high[] = {MAX_ANGLE, MAX_ANGLE, (float)MAX_SPEED_1, (float)MAX_SPEED_2};

ES_INLINE void find_sines(column *state, int first, int end) {
    for (int link = 0; link < 2; link++)
        for (int i = first; i < end; i++) {
            trig angle = sine_cosine(state[THETA_1 + link][i]);
            state[COS_1 + 2 * link][i] = angle.cos;
            state[SIN_1 + 2 * link][i] = angle.sin;
        }
}

/* The equations of motion in Sutton and Barto's book, for links of unit mass, length and inertia:
 * a 2x2 mass matrix, solved by Cramer's rule to spend one division. */
ES_INLINE void find_slopes(int count, column *restrict at, const int32_t *restrict action,
                           column *restrict slope) {
    for (int i = 0; i < count; i++) {
        double speed_1 = at[SPEED_1][i], speed_2 = at[SPEED_2][i];
        double sin_1 = at[SIN_1][i], sin_2 = at[SIN_2][i], cos_2 = at[COS_2][i];
        double mass_11 = 3.5 + cos_2, mass_12 = 1.25 + 0.5 * cos_2, mass_22 = 1.25;
        double inverse = 1 / (mass_11 * mass_22 - mass_12 * mass_12);
        double weight_2 = 0.5 * GRAVITY * (sin_1 * cos_2 + at[COS_1][i] * sin_2);
        double force_1 =
            speed_2 * (0.5 * speed_2 + speed_1) * sin_2 - 1.5 * GRAVITY * sin_1 - weight_2;
        double force_2 = (action[i] - 1) - 0.5 * speed_1 * speed_1 * sin_2 - weight_2;
        slope[THETA_1][i] = speed_1;
        slope[THETA_2][i] = speed_2;
        slope[SPEED_1][i] = (mass_22 * force_1 - mass_12 * force_2) * inverse;
        slope[SPEED_2][i] = (mass_11 * force_2 - mass_12 * force_1) * inverse;
    }
}

/* One fourth-order Runge-Kutta step. Many short loops keep more lanes in flight than a long one. */
ES_INLINE void advance(int count, column *restrict state, const int32_t *restrict action) {
    _Alignas(64) column trial[COLUMNS], slope[4][STATE_SIZE];
    find_slopes(count, state, action, slope[0]);
    for (int stage = 1; stage < 4; stage++) {
        double reach = stage < 3 ? DT / 2 : DT;
        for (int i = 0; i < count; i++)
            for (int k = 0; k < STATE_SIZE; k++)
                trial[k][i] = state[k][i] + reach * slope[stage - 1][k][i];
        find_sines(trial, 0, count);
        find_slopes(count, trial, action, slope[stage]);
    }
    for (int i = 0; i < count; i++) {
        double next[STATE_SIZE];
        for (int k = 0; k < STATE_SIZE; k++)
            next[k] =
                state[k][i] +
                DT / 6 * (slope[0][k][i] + 2 * (slope[1][k][i] + slope[2][k][i]) + slope[3][k][i]);
        state[THETA_1][i] = wrap_angle(next[THETA_1]);
        state[THETA_2][i] = wrap_angle(next[THETA_2]);
        state[SPEED_1][i] = clip(next[SPEED_1], -MAX_SPEED_1, MAX_SPEED_1);
        state[SPEED_2][i] = clip(next[SPEED_2], -MAX_SPEED_2, MAX_SPEED_2);
    }
    find_sines(state, 0, count);
}

ES_INLINE void observe(column *restrict state, int lane, float *restrict row) {
    for (int k = 0; k < 4; k++)
        row[k] = (float)state[COS_1 + k][lane];
    row[4] = (float)state[SPEED_1][lane];
    row[5] = (float)state[SPEED_2][lane];
}

ES_INLINE void judge(int count, column *restrict state, float *restrict reward,
                     uint8_t *restrict terminated) {
    for (int i = 0; i < count; i++) {
        double cos_1 = state[COS_1][i];
        double height = -cos_1 - (cos_1 * state[COS_2][i] - state[SIN_1][i] * state[SIN_2][i]);
        int32_t over = (int32_t)(to_bits(1 - height) >> 63);
        terminated[i] = (uint8_t)over;
        reward[i] = (float)(over - 1);
    }
}

ES_INLINE void step_lanes(es_block *block) {
    column *state = block->state;
    float *obs = block->obs[0];
    int count = block->count;
    advance(count, state, block->action);
    for (int i = 0; i < count; i++)
        observe(state, i, obs + OBS_SIZE * i);
    judge(count, state, block->reward, block->terminated);
}

ES_VECTORIZE(step_block, step_lanes)

static void put(es_env *env, int32_t value, const void *in) {
    (void)value;
    write_lane(env, STATE_SIZE, in);
    find_sines(env->state, env->lane, env->lane + 1);
    observe(env->state, env->lane, env->obs[0]);
}

static void get(const es_env *env, int32_t value, void *out) {
    (void)value;
    read_lane(env, STATE_SIZE, out);
}

static void reset(es_env *env) {
    double state[STATE_SIZE];
    for (int k = 0; k < STATE_SIZE; k++)
        state[k] = (float)es_uniform(env->rng, -0.1, 0.1);
    put(env, 0, state);
}

static const char *check_state(const es_env *env) {
    double low[COLUMNS], high[COLUMNS];
    for (int k = 0; k < COLUMNS; k++) {
        low[k] = k < STATE_SIZE ? state_low[k] : -MAX_SINE;
        high[k] = k < STATE_SIZE ? state_high[k] : MAX_SINE;
    }
    return check_lane(env, COLUMNS, low, high, OBS_SIZE, obs_low, obs_high);
}

static void render(const es_env *env, uint8_t *rgb) {
    const double link = SIDE / 4.4, goal = SIDE / 2 - link;
    double state[STATE_SIZE];
    read_lane(env, STATE_SIZE, state);
    point shoulder = {SIDE / 2, SIDE / 2};
    point elbow = point_toward(shoulder, PI - state[THETA_1], link);
    point tip = point_toward(elbow, PI - state[THETA_1] - state[THETA_2], link);
    canvas picture = blank_canvas(rgb, SIDE, SIDE, PAPER);
    draw_box(picture, (point){0, goal - 1}, (point){SIDE, goal + 1}, GREY);
    draw_line(picture, shoulder, elbow, 11, BLUE);
    draw_line(picture, elbow, tip, 11, RED);
    draw_disc(picture, shoulder, 6, INK);
    draw_disc(picture, elbow, 6, INK);
}

ES_EXPORT(.name = "Acrobot-v1", .summary = "Swing a two-link arm above a line",
          .spec = {.obs = {FLOAT_OBS(OBS_SIZE, obs_low, obs_high)},
                   .actions = {.n = 3},
                   .max_episode_steps = 500,
                   .state_size = COLUMNS * sizeof(double),
                   .values = {STATE_VALUE(STATE_SIZE, state_low, state_high)},
                   .render_height = SIDE,
                   .render_width = SIDE},
          .reset = reset, .step_block = step_block, .get = get, .put = put, .render = render,
          .plain_state = true, .check_state = check_state);
