/* A task -> an env. Included at the end of each file in tasks/. */
#ifndef MUJOCO_HOOKS_H
#define MUJOCO_HOOKS_H

#include <stdlib.h>

#include "options.h"
#include "task.h"
#include "width.h"

#ifndef TIME_LIMIT
#define TIME_LIMIT 1000
#endif
#define INFOS (sizeof infos / sizeof *infos)

/* An env's state is its qpos and qvel, and where its tracked point was last seen. */
enum { QPOS = 0, QVEL = NQ, TRACKED = NQ + NV, COLUMNS = TRACKED + 2 };
enum { DIVERGED };
typedef double column[ES_BLOCK];

static const char *setup(const es_value *given, es_spec *spec, void **shared) {
    /* What v5 made options of, where v4 has none. */
    settings s = {.frame_skip = FRAME_SKIP, .main_body = 1, .forward_reward_weight = 1};
    OPTIONS(READ)
    s.width = es_pick_width();
    s.dt = TIMESTEP * s.frame_skip;

    static const simulation blank;
    double obs[sizeof blank / sizeof(double)];
    spec->obs[0].shape[0] = s.obs_size = (int)(observe(&s, &blank, obs) - obs);
    for (size_t k = 0; k < INFOS; k++) {
        int32_t length = (int32_t)(infos[k].size / sizeof(double));
        spec->info[k] = (es_field){.name = infos[k].name,
                                   .dtype = infos[k].dtype,
                                   .shape = {length > 1 ? length : 0},
                                   .step_only = infos[k].step_only};
    }
    settings *kept = *shared = malloc(sizeof s);
    if (!kept)
        return "there is not enough memory";
    *kept = s;
    kept->dt_table = (es_array){.dtype = ES_FLOAT64, .data = &kept->dt};
    spec->tables[0] = (es_table){"dt", &kept->dt_table, 1};
    return NULL;
}

/* ---- Between an env's rows and a simulation. ---- */

/* Four envs or fewer are faster in narrow vectors, which take half the cache. */
static void simulate(const settings *s, simulation *envs, int count, int steps, int readings) {
    simulator *chosen = simulate_baseline;
#if defined(__x86_64__)
    if (s->width != ES_BASELINE)
        chosen = s->width == ES_AVX512 && count > 4 ? simulate_avx512 : simulate_avx2;
#endif
    chosen(envs, count, steps, readings);
}

static void load_state(column *state, int lane, simulation *sim) {
    for (int j = 0; j < NQ; j++)
        sim->qpos[j] = state[QPOS + j][lane];
    for (int j = 0; j < NV; j++)
        sim->qvel[j] = state[QVEL + j][lane];
}

static void store_state(column *state, int lane, const simulation *sim, const outcome *o) {
    for (int j = 0; j < NQ; j++)
        state[QPOS + j][lane] = sim->qpos[j];
    for (int j = 0; j < NV; j++)
        state[QVEL + j][lane] = sim->qvel[j];
    for (int k = 0; k < 2; k++)
        state[TRACKED + k][lane] = o->tracked[k];
}

ES_INLINE void write_rows(const settings *s, const simulation *sim, const outcome *o, double *obs,
                          void *const *info, size_t row) {
    observe(s, sim, obs + row * (size_t)s->obs_size);
#pragma GCC unroll 16
    for (size_t k = 0; k < INFOS; k++)
        memcpy((char *)info[k] + row * infos[k].size, (const char *)o + infos[k].offset,
               infos[k].size);
}

/* Takes the readings of a state that no step has led to. */
static outcome read_unstepped(const settings *s, simulation *sim) {
    memset(sim->ctrl, 0, sizeof sim->ctrl);
    if (readings(s, true) & READ_FORCES)
        memset(&sim->forces, 0, sizeof sim->forces);
    if (readings(s, false))
        simulate(s, sim, 1, 0, readings(s, false));
    outcome o = {0};
    locate(s, sim, &o);
    return o;
}

static void begin_at(es_env *env, simulation *sim) {
    outcome o = read_unstepped(env->shared, sim);
    store_state(env->state, env->lane, sim, &o);
    write_rows(env->shared, sim, &o, env->obs[0], env->info, 0);
}

/* ---- The hooks. ---- */

static void reset(es_env *env) {
    simulation sim;
    start(env->shared, env->rng, &sim);
    begin_at(env, &sim);
}

/* A step that diverges is undone, pays nothing, and cuts the episode short. */
static void finish_step(es_block *block, int lane, simulation *sim) {
    const settings *s = block->shared;
    column *state = block->state;
    outcome o = {0};
    locate(s, sim, &o);
    o.x_velocity = (o.tracked[0] - state[TRACKED][lane]) / s->dt;
    o.y_velocity = (o.tracked[1] - state[TRACKED + 1][lane]) / s->dt;
    judge(s, sim, &o);
    bool diverged = sim->diverged || !isfinite((float)o.reward);
    if (diverged) {
        load_state(state, lane, sim);
        o = read_unstepped(s, sim);
    }
    store_state(state, lane, sim, &o);
    write_rows(s, sim, &o, block->obs[0], block->info, (size_t)lane);
    block->exact_reward[lane] = o.reward;
    block->terminated[lane] = o.terminated;
    block->truncated[lane] = diverged;
    es_log(block->log, DIVERGED, diverged);
}

static void step_block(es_block *block) {
    const settings *s = block->shared;
    simulation sims[SIMULATIONS_AT_ONCE];
    int lanes[SIMULATIONS_AT_ONCE];
    for (int lane = 0; lane < block->count;) {
        int count = 0;
        for (; lane < block->count && count < SIMULATIONS_AT_ONCE; lane++) {
            if (block->idle >> lane & 1)
                continue;
            load_state(block->state, lane, &sims[count]);
            for (int i = 0; i < NU; i++)
                sims[count].ctrl[i] = block->box_action[lane * NU + i];
            lanes[count++] = lane;
        }
        simulate(s, sims, count, s->frame_skip, readings(s, true));
        for (int i = 0; i < count; i++)
            finish_step(block, lanes[i], &sims[i]);
    }
}

static void get(const es_env *env, int32_t value, void *out) {
    (void)value;
    column *state = env->state;
    for (int j = 0; j < NQ + NV; j++)
        ((double *)out)[j] = state[j][env->lane];
}

static void put(es_env *env, int32_t value, const void *in) {
    (void)value;
    simulation sim;
    memcpy(sim.qpos, in, sizeof sim.qpos);
    memcpy(sim.qvel, (const double *)in + NQ, sizeof sim.qvel);
    begin_at(env, &sim);
}

static const char *check_state(const es_env *env) {
    column *state = env->state;
    for (int j = 0; j < COLUMNS; j++) /* The tracked point lies a little beyond the root. */
        if (!(fabs(state[j][env->lane]) <= (j < TRACKED ? MAX_STATE : 2 * MAX_STATE)))
            return "a position or velocity is not a number within 1e10";
    const settings *s = env->shared;
    for (int i = 0; i < s->obs_size; i++)
        if (!isfinite(((const double *)env->obs[0])[i]))
            return "an observation is not finite";
    return NULL;
}

static void render(const es_env *env, uint8_t *rgb) {
    const settings *s = env->shared;
    simulation sim = {0};
    load_state(env->state, env->lane, &sim);
    simulate(s, &sim, 1, 0, READ_POSITIONS | READ_GEOMS);

    capsule capsules[NGEOM];
    int count = 0;
    for (int i = 0; i < NGEOM; i++) {
        capsule *c = &capsules[count];
        *c = (capsule){.radius = geom_radius[i], .body = geom_body[i]};
        for (int k = 0; k < 3; k++) {
            c->centre[k] = sim.geoms[i][k];
            c->half[k] = geom_half_length[i] * sim.geoms[i][3 + k];
        }
        count += c->radius > 0; /* A plane has none. */
    }
    camera aimed = view;
    for (int k = 0; k < 2 && view.follows; k++)
        aimed.focus[k] += sim.positions.com[k];
    draw_scene(rgb, aimed, capsules, count);
}

ES_EXPORT(.name = NAME, .summary = SUMMARY,
          .spec = {.obs = {{.name = "obs", .dtype = ES_FLOAT64}},
                   .actions = {.size = NU, .lows = ctrl_low, .highs = ctrl_high},
                   .max_episode_steps = TIME_LIMIT,
                   .state_size = COLUMNS * sizeof(double),
                   .values = {{.name = "state",
                               .dtype = ES_FLOAT64,
                               .shape = {NQ + NV},
                               .low = -MAX_STATE,
                               .high = MAX_STATE}},
                   .log = {"diverged"},
                   .render_height = PICTURE_SIZE,
                   .render_width = PICTURE_SIZE,
                   .exact_rewards = true},
          .options = {OPTIONS(DECLARE)}, .setup = setup, .reset = reset, .step_block = step_block,
          .get = get, .put = put, .render = render, .plain_state = true, .check_state = check_state,
          .teardown = free);

#endif
