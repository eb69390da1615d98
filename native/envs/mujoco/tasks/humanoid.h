/* What Humanoid and HumanoidStandup share: their starts, and all that they observe. */
#ifndef MUJOCO_HUMANOID_H
#define MUJOCO_HUMANOID_H

#include "task.h"

#define FRAME_SKIP 5
#define HUMANOID_OPTIONS(X)                                                                        \
    IN_V5(X(STEPS, frame_skip, FRAME_SKIP))                                                        \
    IN_V5(X(FLAG, include_cinert_in_observation, true))                                            \
    IN_V5(X(FLAG, include_cvel_in_observation, true))                                              \
    IN_V5(X(FLAG, include_qfrc_actuator_in_observation, true))                                     \
    IN_V5(X(FLAG, include_cfrc_ext_in_observation, true))                                          \
    X(NUMBER, ctrl_cost_weight, 0.1)                                                               \
    X(NOISE, reset_noise_scale, 0.01)                                                              \
    X(FLAG, exclude_current_positions_from_observation, true)

static const camera view = {{0, 0, 0.8}, .tilt = 20, .span = 2.6, .tile = 0.5, .follows = true};

static int readings(const settings *s, bool stepped) {
    return READ_POSITIONS | READ_MOTION | (stepped ? READ_FORCES : 0);
}

static void start(const settings *s, es_rng *rng, simulation *sim) {
    start_near_rest(rng, s->reset_noise_scale, UNIFORM, sim);
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    /* v4 shows everything, with the zeros of the world and of the free joint. */
    const bool all = VERSION == 4;
    const int body = all ? 0 : 1, bodies = NBODY - body, dof = all ? 0 : 6;
    obs = append(append_qpos(obs, s, sim, 2), sim->qvel, NV);
    if (all || s->include_cinert_in_observation)
        obs = append(obs, sim->motion.cinert + body, 10 * bodies);
    if (all || s->include_cvel_in_observation)
        obs = append(obs, sim->motion.cvel + body, 6 * bodies);
    if (all || s->include_qfrc_actuator_in_observation)
        obs = append(obs, sim->motion.qfrc_actuator + dof, NV - dof);
    if (all || s->include_cfrc_ext_in_observation)
        obs = append(obs, sim->forces.cfrc_ext + body, 6 * bodies);
    return obs;
}

static void locate(const settings *s, const simulation *sim, outcome *o) {
    memcpy(o->tracked, sim->positions.com, sizeof o->tracked);
    set_position(o, VERSION == 4 ? o->tracked : sim->qpos);
    o->z_distance_from_origin = sim->qpos[2] - qpos0[2];
    memcpy(o->tendon_length, sim->motion.ten_length, sizeof o->tendon_length);
    memcpy(o->tendon_velocity, sim->motion.ten_velocity, sizeof o->tendon_velocity);
}

/* Adds the costs of the action, here in float64, and of contact. */
static void charge(const settings *s, const simulation *sim, double contact_weight,
                   range contact_range, outcome *o) {
    double contact = contact_weight * sum_of_squares(sim->forces.cfrc_ext, 6 * NBODY);
    o->reward_quadctrl = -s->ctrl_cost_weight * sum_of_squares(sim->ctrl, NU);
    o->reward_contact = -clip(contact, contact_range);
    o->reward = o->reward_forward + o->reward_survive + o->reward_quadctrl + o->reward_contact;
}

#endif
