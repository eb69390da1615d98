#include "upright.h"

#define SUMMARY "Hop forward on one leg"
#define OPTIONS(X)                                                                                 \
    UPRIGHT_OPTIONS(X)                                                                             \
    X(RANGE, healthy_state_range, -100, 100)                                                       \
    X(RANGE, healthy_z_range, 0.7, inf)                                                            \
    X(RANGE, healthy_angle_range, -0.2, 0.2)

static void judge(const settings *s, const simulation *sim, outcome *o) {
    bool healthy = is_upright(s, sim);
    for (int j = TILT; j < NQ; j++)
        healthy &= is_inside(sim->qpos[j], s->healthy_state_range);
    for (int j = 0; j < NV; j++)
        healthy &= is_inside(sim->qvel[j], s->healthy_state_range);
    judge_health(s, healthy, o);
    judge_running(s, sim, o);
}

#include "hooks.h"
