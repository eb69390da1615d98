#include "humanoid.h"

#define SUMMARY "Get up from the floor"
#define OPTIONS(X)                                                                                 \
    HUMANOID_OPTIONS(X)                                                                            \
    X(NUMBER, uph_cost_weight, 1) /* Gymnasium takes it and does not use it. */                    \
    X(NUMBER, impact_cost_weight, 5e-7)                                                            \
    X(RANGE, impact_cost_range, -inf, 10)

static const info infos[] = {
    INFO(x_position),
    INFO(y_position),
    INFO(z_distance_from_origin),
    INFO(tendon_length),
    INFO(tendon_velocity),
    STEP_INFO_AS("reward_linup", reward_forward),
    STEP_INFO(reward_quadctrl),
    STEP_INFO_AS("reward_impact", reward_contact),
};

static void judge(const settings *s, const simulation *sim, outcome *o) {
    o->reward_forward = sim->qpos[2] / TIMESTEP;
    o->reward_survive = 1;
    charge(s, sim, s->impact_cost_weight, s->impact_cost_range, o);
}

#include "hooks.h"
