/* What a task sees of the physics: one env's numbers, under the names that MuJoCo gives them. */
#ifndef MUJOCO_SIMULATION_H
#define MUJOCO_SIMULATION_H

#include <stdbool.h>

#include "model.h" /* Generated. */

#define AT_LEAST_ONE(size) ((size) ? (size) : 1) /* C has no empty arrays. */
#define MAX_STATE 1e10 /* A simulation has diverged once a position or velocity passes this. */

/* Readings come in groups, each computed only if it is asked for. As in MuJoCo, they describe the
 * last state at which the integrator evaluated forces, which is not quite the state reached. */
enum { READ_POSITIONS = 1, READ_MOTION = 2, READ_FORCES = 4, READ_GEOMS = 8 };

#define POSITIONS(number)                                                                          \
    number xpos[NBODY][3];                                                                         \
    number site_xpos[AT_LEAST_ONE(NSITE)][3];                                                      \
    number com[3]; /* Of the whole model. */

/* Inertias, velocities and wrenches are about the centre of mass. It needs READ_POSITIONS too. */
#define MOTION(number)                                                                             \
    number cinert[NBODY][10];                                                                      \
    number cvel[NBODY][6];                                                                         \
    number qfrc_actuator[NV];                                                                      \
    number ten_length[AT_LEAST_ONE(NTENDON)];                                                      \
    number ten_velocity[AT_LEAST_ONE(NTENDON)];

/* Of contacts on bodies, and of limits on dofs. It needs READ_POSITIONS too. */
#define FORCES(number)                                                                             \
    number cfrc_ext[NBODY][6];                                                                     \
    number qfrc_limit[NV];

typedef struct simulation {
    double qpos[NQ], qvel[NV], ctrl[NU];
    bool diverged; /* If so, nothing else here means anything. */
    struct {
        POSITIONS(double)
    } positions;
    struct {
        MOTION(double)
    } motion;
    struct {
        FORCES(double)
    } forces;
    double geoms[NGEOM][6]; /* Its centre, then its axis. */
} simulation;

/* Advances up to SIMULATIONS_AT_ONCE envs by `steps` timesteps, which may be none, and takes the
 * `readings`. No env's result depends on the others, or on which of these functions is called. */
#define SIMULATIONS_AT_ONCE 8
typedef void simulator(simulation *envs, int count, int steps, int readings);
simulator simulate_baseline, simulate_avx2, simulate_avx512;

#endif
