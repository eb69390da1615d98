/* What Gymnasium's MuJoCo tasks have in common.
 *
 * A task is a file in tasks/, compiled for a model and a VERSION. It includes this header, defines
 * SUMMARY, OPTIONS, `infos`, `view` and the functions declared below, and includes hooks.h. */
#ifndef MUJOCO_TASK_H
#define MUJOCO_TASK_H

#include <math.h>
#include <string.h>

#include "envserver.h"
#include "physics/simulation.h"
#include "picture.h"

#if VERSION == 4
#define IN_V4(...) __VA_ARGS__
#define IN_V5(...)
#else
#define IN_V4(...)
#define IN_V5(...) __VA_ARGS__
#endif

typedef struct range {
    double low, high;
} range;

/* The keywords of Gymnasium's constructors. A task's OPTIONS(X) has an X(kind, name, default) for
 * each that it takes; options.h lists the kinds. The rest are zero. */
typedef struct settings {
    es_width width;
    int obs_size;
    double dt; /* The seconds in a step. */
    es_array dt_table;

    int frame_skip, main_body;
    double reset_noise_scale, healthy_reward;
    double forward_reward_weight, ctrl_cost_weight, contact_cost_weight, impact_cost_weight;
    double uph_cost_weight, reward_dist_weight, reward_control_weight;
    range healthy_state_range, healthy_z_range, healthy_angle_range;
    range contact_force_range, contact_cost_range, impact_cost_range;
    bool terminate_when_unhealthy, exclude_current_positions_from_observation, use_contact_forces;
    bool include_cinert_in_observation, include_cvel_in_observation;
    bool include_qfrc_actuator_in_observation, include_cfrc_ext_in_observation;
} settings;

/* What a step or a reset came to. Each field that is an info has Gymnasium's dtype. */
typedef struct outcome {
    double tracked[2]; /* The point whose speed is rewarded. */
    double x_position, y_position, distance_from_origin, z_distance_from_origin;
    double tendon_length[AT_LEAST_ONE(NTENDON)], tendon_velocity[AT_LEAST_ONE(NTENDON)];

    double x_velocity, y_velocity;
    double reward, reward_forward, reward_survive, reward_contact, reward_dist, reward_quadctrl;
    double distance_penalty, velocity_penalty;
    float reward_ctrl;
    int64_t survived;
    bool terminated;
} outcome;

typedef struct info {
    const char *name;
    es_dtype dtype;
    size_t offset, size; /* Within an outcome. */
    bool step_only;
} info;

#define OF_OUTCOME(field) (((outcome *)NULL)->field)
#define FIELD_INFO(name, field, step_only)                                                         \
    {name, _Generic(OF_OUTCOME(field), float: ES_FLOAT32, int64_t: ES_INT64, default: ES_FLOAT64), \
     offsetof(outcome, field), sizeof OF_OUTCOME(field), step_only}
#define STEP_INFO_AS(name, field) FIELD_INFO(name, field, true)
#define STEP_INFO(field) STEP_INFO_AS(#field, field)
#define INFO(field) FIELD_INFO(#field, field, VERSION == 4) /* A reset has it too, since v5. */

/* The readings that the other functions use, after a step or else after a reset. */
static int readings(const settings *s, bool stepped);
/* Draws an episode's first qpos and qvel. */
static void start(const settings *s, es_rng *rng, simulation *sim);
/* Writes the observation, and returns its end. */
static double *observe(const settings *s, const simulation *sim, double *obs);
/* Fills in the outcome's first group of fields. */
static void locate(const settings *s, const simulation *sim, outcome *o);
/* Fills in the rest, given the velocities. */
static void judge(const settings *s, const simulation *sim, outcome *o);

/* ---- Starts. ---- */

/* By the ratio of uniforms, in which the C library's logarithm only accepts or rejects. */
static inline double draw_normal(es_rng *rng) {
    for (;;) {
        double u = 1 - es_uniform(rng, 0, 1), x = es_uniform(rng, -0.86, 0.86) / u;
        if (x * x <= -4 * log(u))
            return x;
    }
}

typedef enum noise { UNIFORM, NORMAL } noise;

static inline void start_near_rest(es_rng *rng, double scale, noise in_qvel, simulation *sim) {
    for (int j = 0; j < NQ; j++)
        sim->qpos[j] = qpos0[j] + es_uniform(rng, -scale, scale);
    for (int j = 0; j < NV; j++)
        sim->qvel[j] =
            in_qvel == NORMAL ? scale * draw_normal(rng) : es_uniform(rng, -scale, scale);
}

/* ---- Observations. ---- */

static inline double clip(double x, range r) {
    x = x < r.low ? r.low : x;
    return x > r.high ? r.high : x;
}

static inline double *append(double *obs, const void *values, int count) {
    memcpy(obs, values, (size_t)count * sizeof *obs);
    return obs + count;
}

static inline double *append_clipped(double *obs, const void *values, int count, range r) {
    for (int i = 0; i < count; i++)
        obs[i] = clip(((const double *)values)[i], r);
    return obs + count;
}

/* The first `horizontal` of them are left out, unless the options say otherwise. */
static inline double *append_qpos(double *obs, const settings *s, const simulation *sim,
                                  int horizontal) {
    int first = s->exclude_current_positions_from_observation ? horizontal : 0;
    return append(obs, sim->qpos + first, NQ - first);
}

/* ---- Rewards. ---- */

static inline bool is_inside(double x, range r) { return r.low < x && x < r.high; }

static inline double sum_of_squares(const void *values, int count) {
    const double *x = values;
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += x[i] * x[i];
    return sum;
}

static inline void set_position(outcome *o, const double *xy) {
    o->x_position = xy[0];
    o->y_position = xy[1];
    o->distance_from_origin = sqrt(sum_of_squares(xy, 2));
}

/* In float32 and in NumPy's order, which adds eight numbers in pairs and fewer in a row. */
static inline float control_cost(double weight, const simulation *sim) {
    float squares[NU], sum = 0;
    for (int i = 0; i < NU; i++)
        squares[i] = (float)sim->ctrl[i] * (float)sim->ctrl[i];
    for (int stride = 1; NU == 8 && stride < NU; stride *= 2)
        for (int i = 0; i + stride < NU; i += 2 * stride)
            squares[i] += squares[i + stride];
    for (int i = 0; i < (NU == 8 ? 1 : NU); i++)
        sum += squares[i];
    return (float)weight * sum;
}

/* Pays for speed along x, and charges for the action. */
static inline void judge_running(const settings *s, const simulation *sim, outcome *o) {
    o->reward_forward = s->forward_reward_weight * o->x_velocity;
    o->reward_ctrl = -control_cost(s->ctrl_cost_weight, sim);
    o->reward = o->reward_forward + o->reward_survive + o->reward_ctrl;
}

/* Before v5, the step that ends an episode was paid for as a healthy one. */
static inline void judge_health(const settings *s, bool healthy, outcome *o) {
    o->terminated = !healthy && s->terminate_when_unhealthy;
    o->reward_survive = healthy || (VERSION == 4 && o->terminated) ? s->healthy_reward : 0;
}

#endif
