/* What Hopper and Walker2d share: a planar body that must keep its height and its tilt. */
#ifndef MUJOCO_UPRIGHT_H
#define MUJOCO_UPRIGHT_H

#include "task.h"

#define FRAME_SKIP 4
#define UPRIGHT_OPTIONS(X)                                                                         \
    IN_V5(X(STEPS, frame_skip, FRAME_SKIP))                                                        \
    X(NUMBER, forward_reward_weight, 1)                                                            \
    X(NUMBER, ctrl_cost_weight, 1e-3)                                                              \
    X(NUMBER, healthy_reward, 1)                                                                   \
    X(FLAG, terminate_when_unhealthy, true)                                                        \
    X(NOISE, reset_noise_scale, 5e-3)                                                              \
    X(FLAG, exclude_current_positions_from_observation, true)

enum { FORWARD, HEIGHT, TILT };

static const info infos[] = {
    INFO(x_position),
    STEP_INFO(x_velocity),
#if VERSION == 5
    INFO(z_distance_from_origin),
    STEP_INFO(reward_forward),
    STEP_INFO(reward_ctrl),
    STEP_INFO(reward_survive),
#endif
};

static const camera view = {{0, 0, 0.8}, .tilt = 12, .span = 2.8, .tile = 0.5, .follows = true};

static int readings(const settings *s, bool stepped) { return 0; }

static void start(const settings *s, es_rng *rng, simulation *sim) {
    start_near_rest(rng, s->reset_noise_scale, UNIFORM, sim);
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    return append_clipped(append_qpos(obs, s, sim, 1), sim->qvel, NV, (range){-10, 10});
}

static void locate(const settings *s, const simulation *sim, outcome *o) {
    o->tracked[0] = o->x_position = sim->qpos[FORWARD];
    o->z_distance_from_origin = sim->qpos[HEIGHT] - qpos0[HEIGHT];
}

static bool is_upright(const settings *s, const simulation *sim) {
    return is_inside(sim->qpos[HEIGHT], s->healthy_z_range) &&
           is_inside(sim->qpos[TILT], s->healthy_angle_range);
}

#endif
