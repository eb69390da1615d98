#include "task.h"
#include "trig.h"

#define SUMMARY "Bring the tip of a two-link arm to a target"
#define TIME_LIMIT 50
#define FRAME_SKIP 2
#define OPTIONS(X)                                                                                 \
    X(STEPS, frame_skip, FRAME_SKIP)                                                               \
    X(NUMBER, reward_dist_weight, 1)                                                               \
    X(NUMBER, reward_control_weight, 1)

#define REACH 0.2

enum { ARM_JOINTS = 2 };        /* The target's two follow. */
enum { FINGERTIP = 3, TARGET }; /* Bodies. */

static const info infos[] = {STEP_INFO(reward_dist), STEP_INFO(reward_ctrl)};

static const camera view = {.tilt = 90, .span = 0.7, .tile = 0.1};

static int readings(const settings *s, bool stepped) { return READ_POSITIONS; }

static void start(const settings *s, es_rng *rng, simulation *sim) {
    double *target = sim->qpos + ARM_JOINTS;
    for (int j = 0; j < ARM_JOINTS; j++) {
        sim->qpos[j] = qpos0[j] + es_uniform(rng, -0.1, 0.1);
        sim->qvel[j] = es_uniform(rng, -0.005, 0.005);
        sim->qvel[ARM_JOINTS + j] = 0;
    }
    do {
        target[0] = es_uniform(rng, -REACH, REACH);
        target[1] = es_uniform(rng, -REACH, REACH);
    } while (sum_of_squares(target, 2) >= REACH * REACH);
}

static void find_miss(const simulation *sim, double miss[3]) {
    for (int k = 0; k < 3; k++)
        miss[k] = sim->positions.xpos[FINGERTIP][k] - sim->positions.xpos[TARGET][k];
}

static double *observe(const settings *s, const simulation *sim, double *obs) {
    trig shoulder = sine_cosine(sim->qpos[0]), elbow = sine_cosine(sim->qpos[1]);
    double miss[3];
    find_miss(sim, miss);
    obs = append(obs, (double[]){shoulder.cos, elbow.cos, shoulder.sin, elbow.sin}, 4);
    obs = append(obs, sim->qpos + ARM_JOINTS, 2);
    return append(append(obs, sim->qvel, ARM_JOINTS), miss, 2);
}

static void locate(const settings *s, const simulation *sim, outcome *o) {}

static void judge(const settings *s, const simulation *sim, outcome *o) {
    double miss[3];
    find_miss(sim, miss);
    o->reward_dist = -s->reward_dist_weight * sqrt(sum_of_squares(miss, 3));
    o->reward_ctrl = -control_cost(s->reward_control_weight, sim);
    o->reward = o->reward_dist + o->reward_ctrl;
}

#include "hooks.h"
