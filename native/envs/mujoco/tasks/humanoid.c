#include "humanoid.h"

#define SUMMARY "Run forward without falling"
#define OPTIONS(X)                                                                                 \
    HUMANOID_OPTIONS(X)                                                                            \
    IN_V5(X(NUMBER, contact_cost_weight, 5e-7))                                                    \
    IN_V5(X(RANGE, contact_cost_range, -inf, 10))                                                  \
    X(NUMBER, forward_reward_weight, 1.25)                                                         \
    X(NUMBER, healthy_reward, 5)                                                                   \
    X(FLAG, terminate_when_unhealthy, true)                                                        \
    X(RANGE, healthy_z_range, 1, 2)

static const info infos[] = {
    INFO(x_position),
    INFO(y_position),
    INFO(distance_from_origin),
    STEP_INFO(x_velocity),
    STEP_INFO(y_velocity),
#if VERSION == 4
    STEP_INFO_AS("reward_linvel", reward_forward),
    STEP_INFO_AS("forward_reward", reward_forward),
    STEP_INFO_AS("reward_alive", reward_survive),
    STEP_INFO(reward_quadctrl),
#else
    INFO(tendon_length),
    INFO(tendon_velocity),
    STEP_INFO(reward_forward),
    STEP_INFO(reward_survive),
    STEP_INFO_AS("reward_ctrl", reward_quadctrl),
    STEP_INFO(reward_contact),
#endif
};

static void judge(const settings *s, const simulation *sim, outcome *o) {
    judge_health(s, is_inside(sim->qpos[2], s->healthy_z_range), o);
    o->reward_forward = s->forward_reward_weight * o->x_velocity;
    charge(s, sim, s->contact_cost_weight, s->contact_cost_range, o);
}

#include "hooks.h"
