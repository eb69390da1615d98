#include "task.h"

#define SUMMARY "Run as fast as a planar cheetah can"
#define FRAME_SKIP 5
#define OPTIONS(X)                                                                                 \
    IN_V5(X(STEPS, frame_skip, FRAME_SKIP))                                                        \
    X(NUMBER, forward_reward_weight, 1)                                                            \
    X(NUMBER, ctrl_cost_weight, 0.1)                                                               \
    X(NOISE, reset_noise_scale, 0.1)                                                               \
    X(FLAG, exclude_current_positions_from_observation, true)

static const info infos[] = {
    INFO(x_position),
    STEP_INFO(x_velocity),
    STEP_INFO_AS(VERSION == 4 ? "reward_run" : "reward_forward", reward_forward),
    STEP_INFO(reward_ctrl),
};

static const camera view = {{0, 0, 0.6}, .tilt = 12, .span = 2.8, .tile = 0.5, .follows = true};

static int readings(const settings *s, bool stepped) { return 0; }

static void start(const settings *s, es_rng *rng, simulation *sim) {
    start_near_rest(rng, s->reset_noise_scale, NORMAL, sim);
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    return append(append_qpos(obs, s, sim, 1), sim->qvel, NV);
}

static void locate(const settings *s, const simulation *sim, outcome *o) {
    o->tracked[0] = o->x_position = sim->qpos[0];
}

static void judge(const settings *s, const simulation *sim, outcome *o) {
    judge_running(s, sim, o);
}

#include "hooks.h"
