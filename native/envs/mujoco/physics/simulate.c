/* Envs -> lanes -> timesteps, each of one or four evaluations of the forces -> readings -> envs.
 *
 * This is compiled for each model and each vector width, with SIMULATE naming the function. */
#include <string.h>

#include "constraints.h"
#include "pairs.h"

/* A call to a part of the physics that only some models have. */
#if LIMITS
#define WITH_LIMITS(call) call
#else
#define WITH_LIMITS(call) (void)0
#endif
#if FLOOR_POINTS
#define WITH_FLOOR(call) call
#else
#define WITH_FLOOR(call) (void)0
#endif
#if PAIRS
#define WITH_PAIRS(call) call
#else
#define WITH_PAIRS(call) (void)0
#endif

typedef struct state {
    real qpos[NQ], qvel[NV];
} state;

/* Nothing is carried from one call to the next, so an env's future depends on its state alone. */
static void clear(workspace *w) {
    w->unsolved = (mask){0};
    w->at_limit.count = w->on_floor.count = 0;
    memset(w->limit_inertia, 0, sizeof w->limit_inertia);
    memset(w->limit_force, 0, sizeof w->limit_force);
    for (int i = 0; i < LIMITS; i++)
        w->limits[i].row.slack = (mask){0};
    for (int i = 0; i < FLOOR_POINTS; i++)
        for (int k = 0; k < FLOOR_ROWS; k++)
            w->floor[i].rows[k].slack = (mask){0};
    WITH_PAIRS(forget_pairs(w));
}

/* Lanes that are done solve the same system again, and get the same bits. */
static void solve(workspace *w) {
    for (int round = 1;; round++) {
        WITH_LIMITS(load_limits(w));
        WITH_FLOOR(load_links(w));
        factor(w);
        WITH_PAIRS(solve_pair_contacts(w));
        accelerate(w);

        review r = {.careful = splat(round) > BOLD_ROUNDS};
        WITH_LIMITS(review_limits(w, &r));
        WITH_FLOOR(review_floor_contacts(w, &r));
        WITH_PAIRS(review_pair_contacts(w, &r));
        if (!any(r.changed) || round == MAX_ROUNDS) {
            w->unsolved |= r.changed;
            return;
        }
    }
}

/* From w->qpos and w->qvel to w->qacc, as far as the `readings` need. */
__attribute__((noinline)) static void evaluate(workspace *w, int readings) {
    find_pose(w);
    if (FLOOR_POINTS || PAIRS || readings & READ_GEOMS)
        place_geoms(w);
    if (readings & (READ_MOTION | READ_FORCES))
        find_forces(w);
    if (readings & READ_FORCES) {
        WITH_LIMITS(find_limits(w));
        WITH_FLOOR(find_floor_contacts(w));
        WITH_PAIRS(find_pair_contacts(w));
        solve(w);
    }
}

ES_INLINE void start_from(workspace *w, const state *s) {
    for (int j = 0; j < NQ; j++)
        w->qpos[j] = s->qpos[j];
    for (int j = 0; j < NV; j++)
        w->qvel[j] = s->qvel[j];
}

#if RUNGE_KUTTA

static void integrate(workspace *w, state *s) {
    static const double shares[] = {TIMESTEP / 6, TIMESTEP / 3, TIMESTEP / 3, TIMESTEP / 6};
    static const double leads[] = {TIMESTEP / 2, TIMESTEP / 2, TIMESTEP};
    real move[NV], whole_move[NV], qvel[NV];
    for (int j = 0; j < NV; j++) {
        move[j] = whole_move[j] = splat(0);
        qvel[j] = s->qvel[j];
    }
    start_from(w, s);
    for (int stage = 0;; stage++) {
        evaluate(w, READ_FORCES);
        real rate[NV];
        move_rate(w, move, rate);
        for (int j = 0; j < NV; j++) {
            whole_move[j] += shares[stage] * rate[j];
            s->qvel[j] += shares[stage] * w->qacc[j];
        }
        if (stage == 3)
            break;
        for (int j = 0; j < NV; j++) {
            move[j] = leads[stage] * rate[j];
            w->qvel[j] = qvel[j] + leads[stage] * w->qacc[j];
        }
        displace(w, s->qpos, move, w->qpos);
    }
    real qpos[NQ];
    displace(w, s->qpos, whole_move, qpos);
    memcpy(s->qpos, qpos, sizeof qpos);
}

#else

/* Semi-implicit Euler: velocities first, and positions by the new velocities. */
static void integrate(workspace *w, state *s) {
    real qacc[NV], move[NV];
    start_from(w, s);
    evaluate(w, READ_FORCES);
    damped_acceleration(w, qacc);
    for (int j = 0; j < NV; j++) {
        s->qvel[j] += TIMESTEP * qacc[j];
        move[j] = TIMESTEP * s->qvel[j];
    }
    displace(w, w->qpos, move, s->qpos);
}

#endif

static mask is_in_bounds(const state *s) {
    mask within = ~(mask){0};
    for (int j = 0; j < NQ; j++)
        within &= magnitude(s->qpos[j]) <= MAX_STATE;
    for (int j = 0; j < NV; j++)
        within &= magnitude(s->qvel[j]) <= MAX_STATE;
    return within;
}

/* `first` is a field of the first env. Spare lanes copy that env, so they add no contacts. */
static void gather(real *out, const double *first, size_t bytes, int count) {
    for (int lane = 0; lane < LANES; lane++) {
        const char *field = (const char *)first + (lane < count ? lane : 0) * sizeof(simulation);
        for (size_t i = 0; i < bytes / sizeof(double); i++)
            ((double *)&out[i])[lane] = ((const double *)field)[i];
    }
}

/* A neighbour's contact can turn a zero into a negative zero. Adding zero turns it back. */
static void scatter(void *first, const void *in, size_t bytes, int count) {
    for (int lane = 0; lane < count; lane++) {
        double *field = (double *)((char *)first + lane * sizeof(simulation));
        for (size_t i = 0; i < bytes / sizeof(double); i++)
            field[i] = ((const double *)in)[i * LANES + lane] + 0.0;
    }
}

#define GATHER(out, field) gather(out, envs->field, sizeof envs->field, count)
#define SCATTER(field, in) scatter(&envs->field, &(in), sizeof envs->field, count)

static void read_forces(workspace *w, lane_forces *out) {
    real wrenches[NBODY][6];
    memset(wrenches, 0, sizeof wrenches);
    WITH_FLOOR(add_floor_wrenches(w, wrenches));
    WITH_PAIRS(add_pair_wrenches(w, wrenches));
    read_wrenches(w, wrenches, out);
    for (int j = 0; j < NV; j++)
        out->qfrc_limit[j] = w->limit_force[j] - w->limit_inertia[j] * w->qacc[j];
}

static void take_readings(workspace *w, simulation *envs, int count, int readings) {
    if (readings & READ_POSITIONS) {
        lane_positions positions;
        read_positions(w, &positions);
        SCATTER(positions, positions);
    }
    if (readings & READ_MOTION) {
        lane_motion motion;
        read_motion(w, &motion);
        SCATTER(motion, motion);
    }
    if (readings & READ_FORCES) {
        lane_forces forces;
        read_forces(w, &forces);
        SCATTER(forces, forces);
    }
    if (readings & READ_GEOMS) {
        real geoms[NGEOM][6];
        for (int i = 0; i < NGEOM; i++)
            read_geom(w, i, geoms[i]);
        SCATTER(geoms, geoms);
    }
}

static void simulate_lanes(workspace *w, simulation *envs, int count, int steps, int readings) {
    state s;
    real ctrl[NU];
    GATHER(s.qpos, qpos);
    GATHER(s.qvel, qvel);
    GATHER(ctrl, ctrl);
    clear(w);
    drive_motors(w, ctrl);

    mask sound = ~(mask){0};
    for (int step = 0; step < steps; step++) {
        integrate(w, &s);
        sound &= is_in_bounds(&s);
    }
    if (steps) {
        SCATTER(qpos, s.qpos);
        SCATTER(qvel, s.qvel);
    } else {
        start_from(w, &s);
        evaluate(w, readings);
    }
    for (int lane = 0; lane < count; lane++)
        envs[lane].diverged = !sound[lane] || w->unsolved[lane];
    take_readings(w, envs, count, readings);
}

void SIMULATE(simulation *envs, int count, int steps, int readings) {
    static _Thread_local workspace own; /* A large model's would not fit a small thread's stack. */
    workspace *volatile w = &own;       /* Or each part of the physics would look it up anew. */
    for (int first = 0; first < count; first += LANES)
        simulate_lanes(w, envs + first, count - first < LANES ? count - first : LANES, steps,
                       readings);
}
