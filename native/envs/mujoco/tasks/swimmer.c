#include "task.h"

#define SUMMARY "Swim forward with three links"
#define FRAME_SKIP 4
#define OPTIONS(X)                                                                                 \
    X(STEPS, frame_skip, FRAME_SKIP)                                                               \
    X(NUMBER, forward_reward_weight, 1)                                                            \
    X(NUMBER, ctrl_cost_weight, 1e-4)                                                              \
    X(NOISE, reset_noise_scale, 0.1)                                                               \
    X(FLAG, exclude_current_positions_from_observation, true)

static const info infos[] = {
    INFO(x_position),       INFO(y_position),      INFO(distance_from_origin),
    STEP_INFO(x_velocity),  STEP_INFO(y_velocity), STEP_INFO(reward_forward),
    STEP_INFO(reward_ctrl),
};

static const camera view = {.tilt = 90, .span = 5, .tile = 1, .follows = true};

static int readings(const settings *s, bool stepped) { return 0; }

static void start(const settings *s, es_rng *rng, simulation *sim) {
    start_near_rest(rng, s->reset_noise_scale, UNIFORM, sim);
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    return append(append_qpos(obs, s, sim, 2), sim->qvel, NV);
}

static void locate(const settings *s, const simulation *sim, outcome *o) {
    memcpy(o->tracked, sim->qpos, sizeof o->tracked);
    set_position(o, sim->qpos);
}

static void judge(const settings *s, const simulation *sim, outcome *o) {
    judge_running(s, sim, o);
}

#include "hooks.h"
