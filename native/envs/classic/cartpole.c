/* CartPole-v1: balance a pole by pushing its cart left or right. */
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "canvas.h"
#include "classic.h"
#include "trig.h"

#define GRAVITY 9.8
#define POLE_MASS 0.1
#define TOTAL_MASS 1.1
#define HALF_LENGTH 0.5
#define FORCE 10.0
#define DT 0.02
#define X_LIMIT 2.4
#define THETA_LIMIT (12 * 2 * PI / 360)
#define SMALL_ANGLE 0.5 /* Play stays well below this; only put goes past it. */

enum { X, X_DOT, THETA, THETA_DOT, COLUMNS };
enum { SUTTON_BARTO_REWARD };
enum { HEIGHT = 400, WIDTH = 600 };

static const double obs_low[] = {-2 * X_LIMIT, -INFINITY, -2 * THETA_LIMIT, -INFINITY};
static const double obs_high[] = {2 * X_LIMIT, INFINITY, 2 * THETA_LIMIT, INFINITY};
static const double state_low[] = {-1e9, -1e9, -MAX_ANGLE, -1e9};
static const double state_high[] = {1e9, 1e9, MAX_ANGLE, 1e9};

/* Taylor series: within 1e-13 wherever the pole is still up, and 1e-9 at SMALL_ANGLE. */
ES_INLINE trig small_sine_cosine(double x) {
    double z = x * x, z2 = z * z;
    return (trig){x + x * z *
                          ((-1.0 / 6 + z * (1.0 / 120)) + z2 * (-1.0 / 5040 + z * (1.0 / 362880))),
                  1 + z * ((-1.0 / 2 + z * (1.0 / 24)) + z2 * (-1.0 / 720 + z * (1.0 / 40320)))};
}

ES_INLINE void find_sines(int count, const double *restrict theta, double *restrict sines,
                          double *restrict cosines) {
    uint64_t signs = 0;
    for (int i = 0; i < count; i++) {
        trig pole = small_sine_cosine(theta[i]);
        sines[i] = pole.sin;
        cosines[i] = pole.cos;
        signs |= to_bits(SMALL_ANGLE * SMALL_ANGLE - theta[i] * theta[i]);
    }
    if (signs >> 63)
        for (int i = 0; i < count; i++)
            if (theta[i] * theta[i] > SMALL_ANGLE * SMALL_ANGLE) {
                trig pole = sine_cosine(theta[i]);
                sines[i] = pole.sin;
                cosines[i] = pole.cos;
            }
}

/* Gymnasium's Euler step, with DT folded into the constants: `push` and `spin` are impulses. */
ES_INLINE void advance(int count, column *restrict state, const int32_t *restrict action,
                       const double *restrict sines, const double *restrict cosines) {
    const double moment = POLE_MASS * HALF_LENGTH / TOTAL_MASS;
    for (int i = 0; i < count; i++) {
        double sine = sines[i], cosine = cosines[i], theta_dot = state[THETA_DOT][i];
        double push = (2 * action[i] - 1) * (DT * FORCE / TOTAL_MASS) +
                      DT * moment * theta_dot * theta_dot * sine;
        double lever = moment * cosine;
        double spin =
            (DT * GRAVITY * sine - cosine * push) / (HALF_LENGTH * 4 / 3 - lever * cosine);
        state[X][i] += DT * state[X_DOT][i];
        state[X_DOT][i] += push - lever * spin;
        state[THETA][i] += DT * theta_dot;
        state[THETA_DOT][i] = theta_dot + spin;
    }
}

ES_INLINE void report(int first, int end, column *restrict state, float *restrict obs,
                      uint8_t *restrict terminated) {
    for (int i = first; i < end; i++)
        for (int k = 0; k < COLUMNS; k++)
            obs[COLUMNS * i + k] = (float)state[k][i];
    for (int i = first; i < end; i++) {
        uint64_t margins =
            to_bits(X_LIMIT - fabs(state[X][i])) | to_bits(THETA_LIMIT - fabs(state[THETA][i]));
        terminated[i] = (uint8_t)(margins >> 63);
    }
}

#if defined(__x86_64__)
/* `report` for whole fours of lanes; returns how many lanes that was. AVX2 lacks the shuffles that
 * would let the compiler narrow and interleave cheaply, and its attempt slows the step by a fifth.
 */
ES_TARGET_AVX2 static inline int report_fours(int count, column *state, float *obs,
                                              uint8_t *terminated) {
    const __m256d sign = _mm256_set1_pd(-0.0);
    int i = 0;
    for (; i + 4 <= count; i += 4) {
        __m256d x = _mm256_loadu_pd(&state[X][i]), theta = _mm256_loadu_pd(&state[THETA][i]);
        __m128 rows[] = {_mm256_cvtpd_ps(x), _mm256_cvtpd_ps(_mm256_loadu_pd(&state[X_DOT][i])),
                         _mm256_cvtpd_ps(theta),
                         _mm256_cvtpd_ps(_mm256_loadu_pd(&state[THETA_DOT][i]))};
        _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
        for (int k = 0; k < 4; k++)
            _mm_storeu_ps(obs + COLUMNS * (i + k), rows[k]);

        __m256d margins = _mm256_or_pd(X_LIMIT - _mm256_andnot_pd(sign, x),
                                       THETA_LIMIT - _mm256_andnot_pd(sign, theta));
        uint32_t flags =
            (uint32_t)_mm256_movemask_pd(margins) * 0x204081 & 0x01010101; /* A bit to a byte. */
        memcpy(terminated + i, &flags, sizeof flags);
    }
    return i;
}
#endif

ES_INLINE void step_lanes(es_block *block) {
    column *state = block->state;
    _Alignas(64) column sines, cosines;
    int count = block->count, reported = 0;
    find_sines(count, state[THETA], sines, cosines);
    advance(count, state, block->action, sines, cosines);
#if defined(__x86_64__)
    if (block->width == ES_AVX2)
        reported = report_fours(count, state, block->obs[0], block->terminated);
#endif
    report(reported, count, state, block->obs[0], block->terminated);

    float *reward = block->reward;
    if (block->options[SUTTON_BARTO_REWARD].number != 0)
        for (int i = 0; i < count; i++)
            reward[i] = (float)-block->terminated[i];
    else
        for (int i = 0; i < count; i++)
            reward[i] = 1;
}

ES_VECTORIZE(step_block, step_lanes)

ES_INLINE void place(es_env *env, const double *state) {
    float *obs = env->obs[0];
    write_lane(env, COLUMNS, state);
    for (int k = 0; k < COLUMNS; k++)
        obs[k] = (float)state[k];
}

/* Resets are frequent here, so each draw gives two variables, uniform in [-0.05, 0.05). */
static void reset(es_env *env) {
    const double unit = 0.05 * 0x1p-31;
    uint64_t cart = es_random(env->rng), pole = es_random(env->rng);
    place(env, (double[]){(int32_t)cart * unit, (int32_t)(cart >> 32) * unit, (int32_t)pole * unit,
                          (int32_t)(pole >> 32) * unit});
}

static void get(const es_env *env, int32_t value, void *out) {
    (void)value;
    read_lane(env, COLUMNS, out);
}

static void put(es_env *env, int32_t value, const void *in) {
    (void)value;
    place(env, in);
}

/* Wider than what put takes, since one step from there can square a speed. */
static const char *check_state(const es_env *env) {
    static const double low[] = {-2e9, -1e17, -2e9, -1e17}, high[] = {2e9, 1e17, 2e9, 1e17};
    return check_lane(env, COLUMNS, low, high, COLUMNS, low, high);
}

static void render(const es_env *env, uint8_t *rgb) {
    const double scale = WIDTH / (2 * X_LIMIT), track = 300;
    double state[COLUMNS];
    read_lane(env, COLUMNS, state);
    point axle = {WIDTH / 2 + scale * state[X], track - 8};
    canvas picture = blank_canvas(rgb, HEIGHT, WIDTH, PAPER);
    draw_box(picture, (point){0, track - 1}, (point){WIDTH, track + 1}, GREY);
    draw_box(picture, (point){axle.x - 25, track - 15}, (point){axle.x + 25, track + 15}, INK);
    draw_line(picture, axle, point_toward(axle, state[THETA], scale * 2 * HALF_LENGTH), 5, RED);
    draw_disc(picture, axle, 4, PAPER);
}

ES_EXPORT(.name = "CartPole-v1", .summary = "Balance a pole on a cart",
          .spec = {.obs = {FLOAT_OBS(COLUMNS, obs_low, obs_high)},
                   .actions = {.n = 2},
                   .max_episode_steps = 500,
                   .state_size = COLUMNS * sizeof(double),
                   .values = {STATE_VALUE(COLUMNS, state_low, state_high)},
                   .render_height = HEIGHT,
                   .render_width = WIDTH},
          .options = {{.name = "sutton_barto_reward",
                       .kind = ES_INTEGER,
                       .max = 1,
                       .help = "Reward -1 for falling and 0 otherwise, in place of 1 a step"}},
          .reset = reset, .step_block = step_block, .get = get, .put = put, .render = render,
          .plain_state = true, .check_state = check_state);
