#include "task.h"
#include "trig.h"

#define SUMMARY "Balance a pole on a pole on a cart"
#define FRAME_SKIP 5
#define OPTIONS(X)                                                                                 \
    X(STEPS, frame_skip, FRAME_SKIP)                                                               \
    X(NUMBER, healthy_reward, 10)                                                                  \
    X(NOISE, reset_noise_scale, 0.1)

static const info infos[] = {
    STEP_INFO(reward_survive),
    STEP_INFO(distance_penalty),
    STEP_INFO(velocity_penalty),
};

static const camera view = {{0, 0, 0.4}, .span = 3.2};

static int readings(const settings *s, bool stepped) { return READ_POSITIONS | READ_FORCES; }

static void start(const settings *s, es_rng *rng, simulation *sim) {
    start_near_rest(rng, s->reset_noise_scale, NORMAL, sim);
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    const range shown = {-10, 10};
    trig lower = sine_cosine(sim->qpos[1]), upper = sine_cosine(sim->qpos[2]);
    obs = append(obs, (double[]){sim->qpos[0], lower.sin, upper.sin, lower.cos, upper.cos}, 5);
    obs = append_clipped(obs, sim->qvel, NV, shown);
    return append_clipped(obs, sim->forces.qfrc_limit, 1, shown);
}

static void locate(const settings *s, const simulation *sim, outcome *o) {}

static void judge(const settings *s, const simulation *sim, outcome *o) {
    const double *tip = sim->positions.site_xpos[0], *qvel = sim->qvel;
    o->terminated = tip[2] <= 1;
    o->reward_survive = o->terminated ? 0 : s->healthy_reward;
    o->distance_penalty = -(0.01 * tip[0] * tip[0] + (tip[2] - 2) * (tip[2] - 2));
    o->velocity_penalty = -(1e-3 * qvel[1] * qvel[1] + 5e-3 * qvel[2] * qvel[2]);
    o->reward = o->reward_survive + o->distance_penalty + o->velocity_penalty;
}

#include "hooks.h"
