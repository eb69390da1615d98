#include "whole_runs.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "episodes.h"

/* `at` is a row, counted from the run's first. */
static bool is_in_play(const es_run *run, int64_t at) {
    return !(run->groups[at / ES_BLOCK].over >> at % ES_BLOCK & 1);
}

static bool has_agents_in_play(const es_rows *rows, const es_run *run, int64_t env) {
    for (int64_t at = env * rows->agents; at < (env + 1) * rows->agents; at++)
        if (is_in_play(run, at))
            return true;
    return false;
}

static void set_alive(const es_rows *rows, const es_run *run, int64_t env, bool alive) {
    if (rows->alive)
        memset(rows->alive + run->row + env * rows->agents, alive, (size_t)rows->agents);
}

/* ---- Beginnings. ---- */

static const char *prepare_env(es_runner *runner, es_run *run, int64_t env) {
    const es_rows *rows = &runner->rows;
    const int64_t at = env * rows->agents, row = run->row + at;
    es_group *group = &run->groups[at / ES_BLOCK];
    const uint64_t *seed = run->moves.reset[env] == ES_RESEED ? &rows->seed[row] : NULL;
    if (seed)
        es_seed_lane(group, at % ES_BLOCK, *seed);
    for (int64_t other = at + 1; seed && other < at + rows->agents; other++)
        run->groups[other / ES_BLOCK].draws[other % ES_BLOCK] = group->draws[at % ES_BLOCK];
    run->moves.idle[env] = false;
    run->moves.lengths[env] = 0;
    set_alive(rows, run, env, true);
    if (rows->stepped)
        memset(rows->stepped + row, 0, (size_t)rows->agents);
    if (rows->player)
        rows->player[row] = 0;
    if (runner->driver.reset_run)
        return NULL;
    return runner->driver.reset(runner->driver.self, group, at % ES_BLOCK, seed);
}

static const char *enter_env(es_runner *runner, es_run *run, int64_t env) {
    const es_rows *rows = &runner->rows;
    const char *error = NULL;
    for (int64_t at = env * rows->agents; !error && at < (env + 1) * rows->agents; at++)
        error = es_enter_lane(runner, &run->groups[at / ES_BLOCK], at % ES_BLOCK,
                              !rows->alive || rows->alive[run->row + at]);
    if (error || has_agents_in_play(rows, run, env))
        return error;
    snprintf(runner->message, sizeof runner->message,
             "env %" PRId64 " has no agent in play after its reset",
             run->index + env * rows->agents);
    return runner->message;
}

/* Those that moves.reset names. */
static const char *begin_episodes(es_runner *runner, es_run *run) {
    const int64_t envs = run->count / runner->rows.agents;
    const char *error = NULL;
    bool any = false;
    for (int64_t env = 0; !error && env < envs; env++)
        if (run->moves.reset[env] != ES_KEEP) {
            error = prepare_env(runner, run, env);
            any = true;
        }
    if (!error && any && runner->driver.reset_run)
        error = runner->driver.reset_run(runner->driver.self, run);
    for (int64_t env = 0; !error && any && env < envs; env++)
        if (run->moves.reset[env] != ES_KEEP)
            error = enter_env(runner, run, env);
    return error;
}

/* The lanes of the envs that the owner flagged, each on its first row. */
static uint64_t flagged_lanes(const es_rows *rows, const es_run *run, const es_group *group) {
    uint64_t lanes = 0;
    for (int64_t lane = 0, row = group->row; lane < group->count; lane++, row++)
        lanes |= (uint64_t)(rows->reset[row - (row - run->row) % rows->agents] != ES_KEEP) << lane;
    return lanes;
}

const char *es_reset_whole_run(es_runner *runner, es_run *run, bool flagged) {
    const es_rows *rows = &runner->rows;
    const int64_t envs = run->count / rows->agents;
    es_group *const end = run->groups + run->group_count;
    for (es_group *group = run->groups; flagged && run->playing && group < end; group++)
        es_runner_cut(runner, group, flagged_lanes(rows, run, group));
    for (int64_t env = 0; env < envs; env++) {
        const uint8_t flag = flagged ? rows->reset[run->row + env * rows->agents] : ES_KEEP;
        run->moves.reset[env] = flag == ES_KEEP && !run->playing ? ES_CARRY_ON : flag;
    }
    const char *error = begin_episodes(runner, run);
    if (error)
        return error;
    for (es_group *group = run->groups; group < end; group++) {
        const uint64_t asked = flagged ? flagged_lanes(rows, run, group) : 0;
        const uint64_t lost = run->playing ? 0 : es_all_lanes(group->count) & ~asked;
        es_show_reset(runner, run, group, asked, lost);
    }
    for (int64_t env = 0; env < envs; env++) /* One that was lost may await another reset. */
        if ((run->moves.idle[env] = !has_agents_in_play(rows, run, env)))
            set_alive(rows, run, env, false);
    return NULL;
}

/* ---- One step. ---- */

/* The limit is on the env's episode, so it also ends those of agents that joined late. */
static void apply_time_limit(const es_runner *runner, es_run *run) {
    const es_rows *rows = &runner->rows;
    for (int64_t env = 0; env < run->count / rows->agents; env++)
        if (++run->moves.lengths[env] >= runner->max_episode_steps) {
            memset(run->moves.truncated + env * rows->agents, 1, (size_t)rows->agents);
            set_alive(rows, run, env, false);
        }
}

/* The step in which an agent joins is no step of its own, so that reward comes with its first. */
static void pay_joined(const es_rows *rows, es_group *group, es_turn *turn) {
    ES_EACH_LANE (lane, group->joined) {
        turn->reward[lane] += (float)group->returns[lane];
        if (rows->exact_reward)
            turn->reward[lane] =
                (float)(rows->exact_reward[group->row + (int)lane] += group->returns[lane]);
        group->returns[lane] = 0;
    }
    group->joined = 0;
}

static const char *take_in_group(es_runner *runner, es_run *run, es_group *group) {
    const es_rows *rows = &runner->rows;
    const size_t at = (size_t)(group->row - run->row), count = (size_t)group->count;
    const size_t seats = (size_t)rows->seats;
    const uint64_t were_out = group->over;
    es_turn *turn = &runner->turn;
    memcpy(turn->reward, run->moves.reward + at * seats, count * seats * sizeof(float));
    memcpy(turn->terminated, run->moves.terminated + at, count);
    memcpy(turn->truncated, run->moves.truncated + at, count);
    pay_joined(rows, group, turn);
    double owed[ES_BLOCK]; /* Closing the turn clears the rewards of those that were out. */
    ES_EACH_LANE (lane, rows->alive ? were_out : 0) {
        owed[lane] =
            rows->exact_reward ? rows->exact_reward[group->row + (int)lane] : turn->reward[lane];
    }
    const char *error = es_close_turn(runner, run, group);
    if (!rows->alive)
        return error;
    ES_EACH_LANE (lane, group->over & ~were_out) {
        rows->alive[group->row + (int)lane] = false;
    }
    ES_EACH_LANE (lane, were_out) {
        if (!error && rows->alive[group->row + (int)lane]) {
            error = es_enter_lane(runner, group, (int)lane, true);
            group->returns[lane] = owed[lane];
            group->joined |= UINT64_C(1) << lane;
        }
    }
    return error;
}

const char *es_step_whole_run(es_runner *runner, es_run *run) {
    const es_rows *rows = &runner->rows;
    const size_t count = (size_t)run->count;
    es_moves *moves = &run->moves;
    for (int32_t i = 0; runner->recorder && i < run->group_count; i++)
        es_open_turn(runner, &run->groups[i]);
    memset(moves->reward, 0, count * (size_t)rows->seats * sizeof(float));
    memset(moves->terminated, 0, count);
    memset(moves->truncated, 0, count);
    const char *error = runner->driver.step_run(runner->driver.self, run);
    if (runner->max_episode_steps && rows->agents > 1)
        apply_time_limit(runner, run);
    for (int32_t i = 0; !error && i < run->group_count; i++)
        error = take_in_group(runner, run, &run->groups[i]);
    if (error || runner->driver.resets_itself)
        return error;
    for (int64_t entry = run->row; rows->ended_env_over && entry < run->row + run->ended; entry++)
        rows->ended_env_over[entry] =
            !has_agents_in_play(rows, run, (rows->ended_rows[entry] - run->row) / rows->agents);
    for (int64_t env = 0; env < run->count / rows->agents; env++) {
        const bool over = !has_agents_in_play(rows, run, env);
        const bool is_due = moves->idle[env] || (over && rows->autoreset == ES_SAME_STEP);
        moves->reset[env] = is_due ? ES_CARRY_ON : ES_KEEP;
        moves->idle[env] = over;
    }
    return begin_episodes(runner, run);
}
