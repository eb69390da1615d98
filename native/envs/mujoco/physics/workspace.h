/* All that the physics works on, for LANES envs at once. Each call of a simulator starts anew. */
#ifndef MUJOCO_WORKSPACE_H
#define MUJOCO_WORKSPACE_H

#include "lanes.h"
#include "simulation.h"

#if !FLOOR_POINTS
#define FLOOR_ROWS 1
#endif

/* A lane with more contacts between bodies than this counts as diverged. */
#define PAIR_ROWS (PAIRS < 32 ? 2 * PAIRS : 64)

/* One direction in which a constraint can push; generator/constraints.py has the law. */
typedef struct row {
    real weight; /* Zero in lanes that do not have the constraint. */
    real target;
    mask slack; /* The solver's guess of where it does not push. Kept between evaluations. */
} row;

typedef struct limit {
    real side; /* 1 at the lower limit, -1 at the upper. */
    row row;
} limit;

typedef struct floor_contact {
    real point[3];
    real grip[2]; /* The first tangent, times the coefficient of friction. */
    row rows[FLOOR_ROWS];
} floor_contact;

/* Each lane's first contact between bodies, or its second, and so on, whichever pair that is. */
typedef struct pair_contact {
    row row;
    real push[6];
    real body_a, body_b;
    real signs[NV];
    real jacobian[NV], net_force[NV]; /* Its unit force on each dof, before and after reduction. */
    real response[NV];                /* Its acceleration under a unit of each dof's net force. */
    real force;
} pair_contact;

/* What the floor adds to a link's inertia, and the wrench that it applies. */
typedef struct load {
    real parts[LOAD_PARTS];
} load;

/* The constraints of one kind that some lane has. */
#define PRESENT(most)                                                                              \
    struct {                                                                                       \
        int count;                                                                                 \
        short index[(most) + 1];                                                                   \
    }

typedef struct workspace {
    real qpos[NQ], qvel[NV]; /* Where forces are being evaluated. */
    real motor_force[NV];
    real qacc[NV];
    mask unsolved;

    real limit_inertia[NV], limit_force[NV];
    const load *load_on[LINKS]; /* Its place in `loads`, or shared zeros, which spare the cache. */
    load loads[LINKS];
    real inverse_inertia[NV], net_force[NV];
    real link_acceleration[LINKS][6];
    real kept[KEPT]; /* What one generated kernel hands to another. */

    PRESENT(LIMITS) at_limit;
    PRESENT(FLOOR_POINTS) on_floor;
    limit limits[AT_LEAST_ONE(LIMITS)];
    floor_contact floor[AT_LEAST_ONE(FLOOR_POINTS)];

#if PAIRS
    real geom_before[NGEOM][6], travel[NGEOM];
    real clear_until[PAIRS]; /* A pair is apart until its geoms' travels add up to this. */
    int pair_count, pairs_used;
    pair_contact pairs[PAIR_ROWS];
    real pair_matrix[PAIR_ROWS * (PAIR_ROWS + 1) / 2];
#endif
} workspace;

typedef struct lane_positions {
    POSITIONS(real)
} lane_positions;

typedef struct lane_motion {
    MOTION(real)
} lane_motion;

typedef struct lane_forces {
    FORCES(real)
} lane_forces;

ES_INLINE real pushing_weight(const row *r) { return (real)(~r->slack & (mask)r->weight); }

/* Kernels have no loops and index only by the model's own tables. Sanitizers would find nothing
 * in them that the loops around them do not show, and would take minutes to compile them. */
#define KERNEL __attribute__((unused, no_sanitize("address", "undefined"))) static inline

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "kernels.h" /* Generated. */
#pragma GCC diagnostic pop

#endif
