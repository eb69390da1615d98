#include "upright.h"

#define SUMMARY "Walk forward on two legs, in a plane"
#define OPTIONS(X)                                                                                 \
    UPRIGHT_OPTIONS(X)                                                                             \
    X(RANGE, healthy_z_range, 0.8, 2)                                                              \
    X(RANGE, healthy_angle_range, -1, 1)

static void judge(const settings *s, const simulation *sim, outcome *o) {
    judge_health(s, is_upright(s, sim), o);
    judge_running(s, sim, o);
}

#include "hooks.h"
