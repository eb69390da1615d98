#include "task.h"

#define SUMMARY "Run forward on four legs"
#define FRAME_SKIP 5
#define OPTIONS(X)                                                                                 \
    IN_V4(X(FLAG, use_contact_forces, false))                                                      \
    IN_V5(X(STEPS, frame_skip, FRAME_SKIP))                                                        \
    IN_V5(X(NUMBER, forward_reward_weight, 1))                                                     \
    IN_V5(X(BODY, main_body, 1))                                                                   \
    IN_V5(X(FLAG, include_cfrc_ext_in_observation, true))                                          \
    X(NUMBER, ctrl_cost_weight, 0.5)                                                               \
    X(NUMBER, contact_cost_weight, 5e-4)                                                           \
    X(NUMBER, healthy_reward, 1)                                                                   \
    X(FLAG, terminate_when_unhealthy, true)                                                        \
    X(RANGE, healthy_z_range, 0.2, 1)                                                              \
    X(RANGE, contact_force_range, -1, 1)                                                           \
    X(NOISE, reset_noise_scale, 0.1)                                                               \
    X(FLAG, exclude_current_positions_from_observation, true)

static const info infos[] = {
    INFO(x_position),
    INFO(y_position),
    INFO(distance_from_origin),
    STEP_INFO(x_velocity),
    STEP_INFO(y_velocity),
    STEP_INFO(reward_forward),
    STEP_INFO(reward_survive),
    STEP_INFO(reward_ctrl),
#if VERSION == 4
    STEP_INFO_AS("forward_reward", reward_forward),
#else
    STEP_INFO(reward_contact),
#endif
};

static const camera view = {{0, 0, 0.4}, .tilt = 35, .span = 3.2, .tile = 0.5, .follows = true};

static bool pays_for_contact(const settings *s) { return VERSION == 5 || s->use_contact_forces; }

static int readings(const settings *s, bool stepped) {
    return READ_POSITIONS | (stepped && pays_for_contact(s) ? READ_FORCES : 0);
}

static void start(const settings *s, es_rng *rng, simulation *sim) {
    start_near_rest(rng, s->reset_noise_scale, NORMAL, sim);
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    obs = append(append_qpos(obs, s, sim, 2), sim->qvel, NV);
    if (!s->use_contact_forces && !s->include_cfrc_ext_in_observation)
        return obs;
    const int first = VERSION == 5; /* v4 shows the world too. */
    return append_clipped(obs, sim->forces.cfrc_ext + first, 6 * (NBODY - first),
                          s->contact_force_range);
}

static void locate(const settings *s, const simulation *sim, outcome *o) {
    memcpy(o->tracked, sim->positions.xpos[s->main_body], sizeof o->tracked);
    set_position(o, VERSION == 4 ? o->tracked : sim->qpos);
}

static void judge(const settings *s, const simulation *sim, outcome *o) {
    const double height = sim->qpos[2];
    judge_health(s, s->healthy_z_range.low <= height && height <= s->healthy_z_range.high, o);
    judge_running(s, sim, o);
    if (pays_for_contact(s)) {
        double forces[6 * NBODY];
        append_clipped(forces, sim->forces.cfrc_ext, 6 * NBODY, s->contact_force_range);
        o->reward_contact = -s->contact_cost_weight * sum_of_squares(forces, 6 * NBODY);
        o->reward += o->reward_contact;
        if (VERSION == 4) /* It reports this in the control cost's place. */
            o->reward_ctrl = (float)o->reward_contact;
    }
}

#include "hooks.h"
