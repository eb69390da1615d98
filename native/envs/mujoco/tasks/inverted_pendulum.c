#include "task.h"

#define SUMMARY "Balance a pole on a cart, by a continuous force"
#define FRAME_SKIP 2
#define OPTIONS(X)                                                                                 \
    X(STEPS, frame_skip, FRAME_SKIP)                                                               \
    X(NOISE, reset_noise_scale, 0.01)

static const info infos[] = {STEP_INFO_AS("reward_survive", survived)};

static const camera view = {{0, 0, 0.3}, .span = 2.6};

static int readings(const settings *s, bool stepped) { return 0; }

static void start(const settings *s, es_rng *rng, simulation *sim) {
    start_near_rest(rng, s->reset_noise_scale, UNIFORM, sim);
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    return append(append(obs, sim->qpos, NQ), sim->qvel, NV);
}

static void locate(const settings *s, const simulation *sim, outcome *o) {}

static void judge(const settings *s, const simulation *sim, outcome *o) {
    o->terminated = fabs(sim->qpos[1]) > 0.2;
    o->reward = o->survived = !o->terminated;
}

#include "hooks.h"
