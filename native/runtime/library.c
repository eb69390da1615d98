#include "library.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "width.h"

const char *es_library_setup(es_library *library) {
    const es_definition *definition = library->definition;
    if (!definition->reset || !definition->step == !definition->step_block)
        return "ES_EXPORT needs .reset, and exactly one of .step and .step_block";
    if (!definition->save != !definition->load)
        return "ES_EXPORT needs both .save and .load, or neither";
    library->spec = definition->spec;
    const char *error = definition->setup
                            ? definition->setup(library->options, &library->spec, &library->shared)
                            : NULL;
    if (!error && definition->step_block && library->spec.state_size % 8)
        error = "with .step_block, .state_size must be a multiple of 8";
    if (!error && library->spec.keeps_score && (!definition->step || library->spec.seats > 1))
        error = ".keeps_score needs .step, and one seat";
    if (!error && library->spec.exact_rewards && library->spec.seats > 1)
        error = ".exact_rewards needs one seat";
    if (!error && library->spec.agents > 1 &&
        (!definition->step || library->spec.seats > 1 || library->spec.exact_rewards ||
         library->spec.keeps_score))
        error = ".agents needs .step, and none of .seats, .exact_rewards and .keeps_score";
    if (!error && definition->check_state &&
        !(library->old_state = malloc(library->spec.state_size + 1)))
        error = "there is not enough memory for the envs' state";
    library->env.options = library->block.options = library->options;
    library->env.shared = library->block.shared = library->shared;
    library->env.log = library->block.log = library->log;
    library->block.exact_reward = library->spec.exact_rewards ? library->exact_reward : NULL;
    library->block.width = es_pick_width();
    return error;
}

/* What few envs have is kept out of line, since the fastest envs would pay for its registers. */
#define SELDOM __attribute__((noinline)) static

SELDOM void aim_at_further_fields(es_env *env, const es_rows *rows, size_t row) {
    for (int leaf = 1; leaf < rows->leaves; leaf++)
        env->obs[leaf] = rows->obs[leaf] + row * rows->obs_bytes[leaf];
    for (int field = 0; field < rows->infos; field++)
        env->info[field] = rows->info[field] + row * rows->info_bytes[field];
}

/* At what every env has: its state, its random stream and its first observation. */
ES_INLINE es_env *aim_at_basics(es_library *library, es_group *group, int lane) {
    const es_rows *rows = library->rows;
    es_env *env = &library->env;
    size_t row = (size_t)(group->row + lane);
    if (library->definition->step_block) {
        env->state = group->state;
        env->lane = lane;
    } else {
        env->state = (char *)group->state + (size_t)lane * library->spec.state_size;
    }
    env->index = group->index + lane;
    env->rng = &group->rng[lane];
    env->obs[0] = rows->obs[0] + row * rows->obs_bytes[0];
    return env;
}

ES_INLINE es_env *aim_at_row(es_library *library, es_group *group, int lane) {
    const es_rows *rows = library->rows;
    es_env *env = aim_at_basics(library, group, lane);
    size_t row = (size_t)(group->row + lane);
    env->player = rows->player ? rows->player[row] : 0;
    if (rows->leaves > 1 || rows->infos)
        aim_at_further_fields(env, rows, row);
    return env;
}

/* The runner keeps state by row. An env of agents has that of all its rows, which lie together. */
static size_t state_per_row(const es_spec *spec) {
    const size_t agents = (size_t)spec->agents;
    return spec->agents > 1 ? (spec->state_size + 64 * agents - 1) / (64 * agents) * 64
                            : spec->state_size;
}

SELDOM es_env *aim_at_agent(es_library *library, es_group *group, int lane) {
    const int32_t agents = library->rows->agents;
    library->env.agent = (int32_t)((group->index + lane) % agents);
    for (lane -= library->env.agent; lane < 0; lane += ES_BLOCK)
        group--;
    es_env *env = aim_at_row(library, group, lane);
    env->state = (char *)group->state + (size_t)lane * state_per_row(&library->spec);
    env->index /= agents;
    /* Only step may reach the real rewards. Spare ones follow the actions. */
    env->reward = (float *)library->actions + agents * library->rows->action_size;
    env->alive = (bool *)library->rows->alive + group->row + lane;
    return env;
}

/* At the env that the lane belongs to. */
ES_INLINE es_env *aim(es_library *library, es_group *group, int lane) {
    return __builtin_expect(library->rows->agents == 1, 1) ? aim_at_row(library, group, lane)
                                                           : aim_at_agent(library, group, lane);
}

/* Takes back from the env what a hook may have changed. */
ES_INLINE const char *settle(es_library *library, const es_group *group, int lane) {
    es_env *env = &library->env;
    if (library->rows->player)
        library->rows->player[group->row + lane] = env->player;
    if (!env->error)
        return NULL;
    snprintf(library->message, sizeof library->message, "env %" PRId64 ": %s", env->index,
             env->error);
    env->error = NULL;
    return library->message;
}

static const char *init(void *self, const es_rows *rows, es_run *run) {
    es_library *library = self;
    library->rows = rows;
    library->env.reward = library->spare_reward;
    if (rows->agents > 1 && !library->actions &&
        !(library->actions = calloc((size_t)rows->agents * (size_t)(rows->action_size + 1), 4)))
        return "there is not enough memory for the envs' actions";
    for (int64_t i = 0; library->definition->init && i < run->count; i += rows->agents) {
        es_group *group = &run->groups[i / ES_BLOCK];
        es_env *env = aim(library, group, i % ES_BLOCK);
        const char *error = library->definition->init(env);
        if (error)
            env->error = error;
        if ((error = settle(library, group, i % ES_BLOCK)))
            return error;
    }
    return NULL;
}

static void close_run(void *self, es_run *run) {
    es_library *library = self;
    for (int64_t i = 0; i < run->count; i += library->rows->agents, run->closed++)
        library->definition->close(aim(library, &run->groups[i / ES_BLOCK], i % ES_BLOCK));
}

/* Rewards that are float64 are shown as both. */
static void take_exact_rewards(es_library *library, const es_group *group, es_turn *turn) {
    for (int lane = 0; lane < group->count; lane++) {
        library->rows->exact_reward[group->row + lane] = library->exact_reward[lane];
        turn->reward[lane] = (float)library->exact_reward[lane];
    }
    memset(library->exact_reward, 0, sizeof library->exact_reward);
}

static const char *step_each(void *self, es_group *group, es_turn *turn) {
    es_library *library = self;
    const es_rows *rows = library->rows;
    const bool box = rows->action_dtype == ES_FLOAT32;
    const bool is_exact = rows->exact_reward, keeps_score = rows->ended_game_over;
    const size_t action_size = (size_t)rows->action_size, seats = (size_t)rows->seats;
    const char *error = NULL;
    ES_EACH_LANE (lane, es_all_lanes(group->count) & ~turn->idle) {
        es_env *env = aim_at_row(library, group, (int)lane);
        const void *action = (const int32_t *)turn->action + lane * action_size;
        if (box)
            env->box_action = action;
        else
            env->action = action;
        env->reward = turn->reward + lane * seats;
        env->terminated = env->truncated = false;
        if (is_exact)
            env->exact_reward = library->exact_reward + lane;
        if (keeps_score) {
            env->game_goes_on = false;
            env->score = 0;
        }
        library->definition->step(env);
        if (keeps_score) {
            turn->score[lane] = env->score;
            group->going_on |= (uint64_t)(env->game_goes_on && (env->terminated || env->truncated))
                               << lane;
        }
        turn->terminated[lane] = env->terminated;
        turn->truncated[lane] = env->truncated;
        if ((error = settle(library, group, (int)lane)))
            break;
    }
    library->env.reward = library->spare_reward; /* So that no other hook can reach the turn. */
    if (rows->exact_reward)
        take_exact_rewards(library, group, turn);
    return error;
}

static void show_actions(es_library *library, int64_t row) {
    const es_rows *rows = library->rows;
    const size_t first = (size_t)row * (size_t)rows->action_size;
    if (rows->action_dtype == ES_FLOAT32) {
        library->env.box_action = (const float *)rows->action + first;
    } else if (rows->action_dtype == ES_INT32) {
        library->env.action = (const int32_t *)rows->action + first;
    } else {
        for (size_t i = 0; i < (size_t)rows->agents * (size_t)rows->action_size; i++)
            library->actions[i] = ((const uint8_t *)rows->action)[first + i];
        library->env.action = library->actions;
    }
}

static const char *step_agents(void *self, es_run *run) {
    es_library *library = self;
    const int32_t agents = library->rows->agents;
    const es_moves *moves = &run->moves;
    const char *error = NULL;
    for (int64_t at = 0; !error && at < run->count; at += agents) {
        if (moves->idle[at / agents])
            continue;
        es_group *group = &run->groups[at / ES_BLOCK];
        es_env *env = aim(library, group, at % ES_BLOCK);
        show_actions(library, run->row + at);
        env->reward = moves->reward + at;
        env->terminated = env->truncated = false;
        library->definition->step(env);
        for (int32_t agent = 0; agent < agents; agent++) {
            moves->terminated[at + agent] = env->terminated || !env->alive[agent];
            moves->truncated[at + agent] = env->truncated;
        }
        if (env->terminated || env->truncated) /* So that none joins. */
            memset(env->alive, false, (size_t)agents);
        error = settle(library, group, at % ES_BLOCK);
    }
    return error;
}

static const char *step_block(void *self, es_group *group, es_turn *turn) {
    es_library *library = self;
    const es_rows *rows = library->rows;
    es_block *block = &library->block;
    block->state = group->state;
    block->count = group->count;
    block->idle = turn->idle;
    block->index = group->index;
    block->rng = group->rng;
    for (int leaf = 0; leaf < rows->leaves; leaf++)
        block->obs[leaf] = rows->obs[leaf] + (size_t)group->row * rows->obs_bytes[leaf];
    for (int field = 0; field < rows->infos; field++)
        block->info[field] = rows->info[field] + (size_t)group->row * rows->info_bytes[field];
    block->action = rows->action_dtype == ES_FLOAT32 ? NULL : turn->action;
    block->box_action = block->action ? NULL : turn->action;
    block->reward = turn->reward;
    block->terminated = turn->terminated;
    block->truncated = turn->truncated;
    block->player = rows->player ? rows->player + group->row : NULL;
    /* What an idle lane draws must not count: it would depend on the ignored action. */
    es_rng kept[ES_BLOCK];
    ES_EACH_LANE (lane, turn->idle) {
        kept[lane] = group->rng[lane];
    }
    library->definition->step_block(block);
    ES_EACH_LANE (lane, turn->idle) {
        group->rng[lane] = kept[lane];
    }
    if (rows->exact_reward)
        take_exact_rewards(library, group, turn);
    return block->error;
}

SELDOM void clear_step_infos(es_library *library) {
    const es_rows *rows = library->rows;
    for (int field = 0; field < rows->infos; field++)
        if (library->spec.info[field].step_only)
            memset(library->env.info[field], 0, rows->info_bytes[field] * (size_t)rows->agents);
}

static const char *reset(void *self, es_group *group, int lane, const uint64_t *seed) {
    es_library *library = self;
    const es_rows *rows = library->rows;
    es_env *env = aim(library, group, lane);
    if (rows->infos)
        clear_step_infos(library);
    env->seed = seed;
    if (rows->ended_game_over) {
        if (seed)
            group->going_on &= ~(UINT64_C(1) << lane);
        env->game_goes_on = group->going_on >> lane & 1;
    }
    library->definition->reset(env);
    return settle(library, group, lane);
}

/* Quicker, for an env with one observation and no seats, agents, info or score. */
static const char *reset_basic(void *self, es_group *group, int lane, const uint64_t *seed) {
    es_library *library = self;
    es_env *env = aim_at_basics(library, group, lane);
    env->player = 0;
    env->seed = seed;
    library->definition->reset(env);
    return env->error ? settle(library, group, lane) : NULL;
}

static void mask(void *self, es_group *group, int lane, uint64_t *bits) {
    es_library *library = self;
    library->definition->mask(aim(library, group, lane), bits);
}

static void get(void *self, es_group *group, int lane, int32_t value, void *out) {
    es_library *library = self;
    library->definition->get(aim(library, group, lane), value, out);
}

static const char *put(void *self, es_group *group, int lane, int32_t value, const void *in) {
    es_library *library = self;
    library->definition->put(aim(library, group, lane), value, in);
    return settle(library, group, lane);
}

static void render(void *self, es_group *group, int lane, uint8_t *rgb) {
    es_library *library = self;
    library->definition->render(aim(library, group, lane), rgb);
}

/* A plain state is one piece, or with step_block one 8-byte piece from each of its arrays. */
static void copy_plain(es_library *library, es_env *env, char *out, const char *in) {
    size_t size = library->spec.state_size, piece = library->definition->step_block ? 8 : size;
    for (size_t at = 0; at < size; at += piece) {
        char *state = (char *)env->state + at * ES_BLOCK + (size_t)env->lane * 8;
        memcpy(out ? out + at : state, out ? state : in + at, piece);
    }
}

static size_t save(void *self, es_group *group, int lane, void *out) {
    es_library *library = self;
    es_env *env = aim(library, group, lane);
    if (!library->definition->save) {
        if (out)
            copy_plain(library, env, out, NULL);
        return library->spec.state_size;
    }
    /* The env gets memory of its own, since an entry's tail has no alignment. */
    size_t size = library->definition->save(env, NULL);
    if (out) {
        void *aligned = calloc(1, size + 1);
        if (!aligned)
            abort();
        library->definition->save(env, aligned);
        memcpy(out, aligned, size);
        free(aligned);
    }
    return size;
}

static const char *load(void *self, es_group *group, int lane, const void *in, size_t size) {
    es_library *library = self;
    es_env *env = aim(library, group, lane);
    if (!library->definition->load) {
        if (size != library->spec.state_size)
            return "the env's state has another size now";
        if (library->definition->check_state)
            copy_plain(library, env, library->old_state, NULL);
        copy_plain(library, env, NULL, in);
        const char *fault =
            library->definition->check_state ? library->definition->check_state(env) : NULL;
        if (fault)
            copy_plain(library, env, NULL, library->old_state);
        return fault;
    }
    void *aligned = malloc(size + 1);
    if (!aligned)
        return "there is not enough memory";
    const char *error = library->definition->load(env, memcpy(aligned, in, size), size);
    free(aligned);
    return error;
}

es_driver es_library_driver(es_library *library) {
    const es_definition *definition = library->definition;
    const bool has_agents = library->spec.agents > 1;
    const bool saves = (definition->plain_state || definition->save) && !has_agents;
    const es_spec *spec = &library->spec;
    const bool is_basic = !(has_agents || spec->seats > 1 || spec->keeps_score ||
                            spec->obs[1].name || spec->info[0].name);
    return (es_driver){.self = library,
                       .state_size = state_per_row(&library->spec),
                       .whole_blocks = definition->step_block,
                       .init = init,
                       .close = definition->close ? close_run : NULL,
                       .step = definition->step_block ? step_block : step_each,
                       .step_run = has_agents ? step_agents : NULL,
                       .reset = is_basic ? reset_basic : reset,
                       .mask = definition->mask ? mask : NULL,
                       .get = definition->get ? get : NULL,
                       .put = definition->put ? put : NULL,
                       .render = definition->render ? render : NULL,
                       .save = saves ? save : NULL,
                       .load = saves ? load : NULL};
}
