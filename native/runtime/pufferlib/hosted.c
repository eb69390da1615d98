/* An env's observations are its rows of the segment. Its other buffers are private, so that it may
 * write to its actions and read back its terminals. */
#include "hosted.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SLACK_BYTES 64

struct es_env_array {
    es_env_array *next;
    int64_t row, count; /* The first row, and the number of envs. */
    char *envs, *buffers[ES_PUFFER_BUFFERS];
    float *actions, *rewards;      /* Per row. */
    uint8_t *terminals;            /* Per row. */
    uint8_t *restarted, *finished; /* Per env. Finished: it ended, and has yet to call c_reset. */
    uint8_t *late;                 /* Per env: this step only made that late call. */
};

static const char *set_error(es_hosted *hosted, const char *message) {
    if (!*hosted->message)
        snprintf(hosted->message, sizeof hosted->message, "%s", message);
    return hosted->message;
}

static const char *error_of(es_hosted *hosted) { return *hosted->message ? hosted->message : NULL; }

static const es_item *find(const es_dict *dict, const char *key) {
    for (int i = 0; i < dict->size; i++)
        if (!strcmp(dict->items[i].key, key))
            return &dict->items[i];
    return NULL;
}

/* ---- What the env calls. ---- */

static void asked(void *self, const char *key) {
    es_hosted *hosted = self;
    if (hosted->putting && !strcmp(key, hosted->putting))
        hosted->putting = NULL;
}

/* put() gives one value, so any other that my_put insists on stays as my_get reports it. */
static double missing(void *self, const char *key) {
    es_hosted *hosted = self;
    const es_puffer_definition *definition = hosted->definition;
    const es_item *now = hosted->put_target && definition->get
                             ? find(definition->get(hosted->put_target), key)
                             : NULL;
    if (now)
        return now->value;
    snprintf(hosted->message, sizeof hosted->message, "the env also needs '%s'", key);
    longjmp(hosted->escape, 1);
}

static void failed(void *self, const char *message) { set_error(self, message); }

/* ---- Making envs. ---- */

size_t es_hosted_bytes(const es_hosted *hosted, int buffer) {
    const int32_t items[] = {[ES_OBSERVATIONS] = hosted->observation_size,
                             [ES_ACTIONS] = hosted->action_size,
                             [ES_REWARDS] = 1,
                             [ES_TERMINALS] = 1,
                             [ES_MASK] = hosted->definition->mask_size};
    return (size_t)hosted->agents * (size_t)items[buffer] * hosted->definition->item_bytes[buffer];
}

static void seed_env(es_hosted *hosted, void *env, uint64_t seed) {
    uint32_t folded = (uint32_t)(seed >> 32 ? es_hash(seed) : seed);
    srand(folded);
    if (hosted->definition->seed)
        hosted->definition->seed(env, folded);
}

void es_hosted_share(es_hosted *hosted) {
    if (hosted->shared || !hosted->definition->share)
        return;
    hosted->shared = true;
    srand((uint32_t)hosted->seed);
    void *state = hosted->definition->share(&hosted->kwargs);
    ((es_item *)find(&hosted->kwargs, "state"))->ptr = state;
}

void es_hosted_init(es_hosted *hosted, void *env, int64_t number) {
    int64_t seed = hosted->seed * hosted->pool_envs + number;
    seed_env(hosted, env, (uint64_t)seed);
    if (hosted->definition->contract == 3)
        ((es_item *)find(&hosted->kwargs, "seed"))->value = (double)(seed & INT32_MAX);
    hosted->definition->init(env, &hosted->kwargs);
}

static void *env_at(const es_hosted *hosted, const es_env_array *array, int64_t number) {
    return array->envs + (size_t)number * hosted->definition->env_bytes;
}

static void find_buffers(const es_hosted *hosted, const es_env_array *array, int64_t number,
                         void **buffers) {
    for (int i = 0; i < ES_PUFFER_BUFFERS; i++)
        buffers[i] = array->buffers[i] + (size_t)number * es_hosted_bytes(hosted, i);
}

static void bind(const es_hosted *hosted, const es_env_array *array, int64_t number) {
    void *buffers[ES_PUFFER_BUFFERS];
    find_buffers(hosted, array, number, buffers);
    hosted->definition->bind(env_at(hosted, array, number), buffers);
}

static void *zeroed(es_hosted *hosted, int64_t count, size_t bytes) {
    void *memory = calloc(1, (size_t)count * bytes + SLACK_BYTES);
    if (!memory) {
        set_error(hosted, "there is not enough memory for the envs");
        longjmp(hosted->escape, 1);
    }
    return memory;
}

static void make_array(es_hosted *hosted, const es_run *run) {
    const es_puffer_definition *definition = hosted->definition;
    es_env_array *array = zeroed(hosted, 1, sizeof *array);
    array->row = run->row;
    array->count = run->count / hosted->agents;
    array->buffers[ES_OBSERVATIONS] =
        (char *)hosted->rows->obs[0] + (size_t)run->row * hosted->rows->obs_bytes[0];
    for (int i = ES_ACTIONS; i < ES_PUFFER_BUFFERS; i++)
        array->buffers[i] = zeroed(hosted, array->count, es_hosted_bytes(hosted, i));
    array->actions = zeroed(hosted, run->count * hosted->action_size, sizeof(float));
    array->rewards = zeroed(hosted, run->count, sizeof(float));
    array->terminals = zeroed(hosted, run->count, 1);
    array->restarted = zeroed(hosted, array->count, 1);
    array->finished = zeroed(hosted, array->count, 1);
    array->late = zeroed(hosted, array->count, 1);

    es_hosted_share(hosted);
    if (definition->make_all) {
        int32_t made = 0;
        srand((uint32_t)(hosted->seed * hosted->pool_envs + run->index / hosted->agents));
        array->envs = definition->make_all(&hosted->kwargs, (int32_t)run->count, &made);
        if (!array->envs || made != array->count)
            set_error(hosted, "my_vec_init did not make one env for each `agents` rows");
    } else {
        array->envs = zeroed(hosted, array->count, definition->env_bytes);
    }
    for (int64_t i = 0; i < array->count && !error_of(hosted); i++) {
        if (definition->init && definition->contract < 5)
            bind(hosted, array, i);
        if (definition->init)
            es_hosted_init(hosted, env_at(hosted, array, i), run->index / hosted->agents + i);
        if (definition->agents && definition->agents(env_at(hosted, array, i)) != hosted->agents)
            set_error(hosted, "its envs differ in num_agents; a pool needs them all alike");
        if (definition->contract > 3 && !error_of(hosted))
            bind(hosted, array, i);
    }
    if (!error_of(hosted)) {
        array->next = hosted->arrays;
        hosted->arrays = array;
    }
}

static const char *init(void *self, const es_rows *rows, es_run *run) {
    es_hosted *hosted = self;
    hosted->rows = rows;
    *hosted->message = '\0';
    *hosted->definition->host = (es_puffer_host){hosted, asked, missing, failed};
    if (!setjmp(hosted->escape))
        make_array(hosted, run);
    return error_of(hosted);
}

static es_env_array **link_to(es_hosted *hosted, int64_t row) {
    es_env_array **link = &hosted->arrays;
    while (row < (*link)->row || row >= (*link)->row + (*link)->count * hosted->agents)
        link = &(*link)->next;
    return link;
}

static void close_run(void *self, es_run *run) {
    es_hosted *hosted = self;
    const es_puffer_definition *definition = hosted->definition;
    es_env_array **link = link_to(hosted, run->row), *array = *link;
    *link = array->next;
    for (int64_t i = 0; i < array->count; i++, run->closed++)
        definition->close(env_at(hosted, array, i));
    if (definition->close_all)
        definition->close_all(array->envs);
    if (!hosted->arrays && definition->unshare)
        definition->unshare(array->envs);
    hosted->shared &= hosted->arrays != NULL;
    /* The rest is left to the process's exit: some envs free their buffers in c_close. */
}

/* ---- Stepping. ---- */

static const char *begin(void *self, es_run *run, es_op op) {
    es_hosted *hosted = self;
    (void)op;
    hosted->array = *link_to(hosted, run->row);
    return NULL;
}

static void take_actions(const es_hosted *hosted, float *restrict to, int64_t row, int64_t rows) {
    const size_t first = (size_t)(row * hosted->action_size);
    const size_t count = (size_t)(rows * hosted->action_size);
    const void *from = hosted->rows->action;
    const float low = (float)hosted->action_low, high = (float)hosted->action_high;
    if (hosted->rows->action_dtype == ES_UINT8)
        for (size_t i = 0; i < count; i++)
            to[i] = ((const uint8_t *)from)[first + i];
    else if (hosted->rows->action_dtype == ES_INT32)
        for (size_t i = 0; i < count; i++)
            to[i] = (float)((const int32_t *)from)[first + i];
    else
        for (size_t i = 0; i < count; i++) {
            float action = ((const float *)from)[first + i];
            to[i] = action < low ? low : action > high ? high : action;
        }
}

/* Some envs flag an ending and call c_reset only in the next step, which then ends nothing. */
ES_INLINE void note_endings(es_env_array *array, int64_t first, int64_t stop, int32_t agents) {
    uint8_t *restrict late = array->late, *restrict finished = array->finished;
    const uint8_t *restrict restarted = array->restarted, *restrict terminals = array->terminals;
    for (int64_t i = first; i < stop; i++) {
        uint8_t all = 1;
        for (int32_t agent = 0; agent < agents; agent++)
            all &= terminals[i * agents + agent];
        late[i] = finished[i] & restarted[i];
        finished[i] = all & !restarted[i];
    }
}

/* Steps `count` rows, which are whole envs, from the first of `groups` on. */
ES_INLINE void step_envs(es_hosted *hosted, es_group *groups, int64_t count, int32_t agents,
                         const es_moves *moves) {
    es_env_array *array = hosted->array;
    const int64_t row = groups->row - array->row;
    const int64_t first = row / agents, stop = first + count / agents;
    take_actions(hosted, array->actions, array->row + row, count);
    if (hosted->keeps_terminals) {
        const size_t bytes = es_hosted_bytes(hosted, ES_TERMINALS);
        memset(array->buffers[ES_TERMINALS] + (size_t)first * bytes, 0,
               (size_t)(stop - first) * bytes);
    }
    void *buffers[ES_PUFFER_BUFFERS];
    find_buffers(hosted, array, first, buffers);
    hosted->definition->step(&(es_puffer_step){
        env_at(hosted, array, first), stop - first, agents, hosted->action_size, array->actions,
        array->rewards + row, array->terminals + row, array->restarted + first, buffers});
    note_endings(array, first, stop, agents);

    memcpy(moves->reward, array->rewards + row, (size_t)count * sizeof(float));
    uint8_t *restrict terminated = moves->terminated, *restrict truncated = moves->truncated;
    const uint8_t *restrict terminals = array->terminals + row;
    const uint8_t *restrict restarted = array->restarted, *restrict late = array->late;
    uint8_t any_late = 0;
    for (int64_t at = 0; at < count; at++) {
        int64_t env = first + at / agents;
        /* A restart leaves nothing to bootstrap from, so it terminates even with no terminal. */
        terminated[at] = (terminals[at] | restarted[env]) & !late[env];
        truncated[at] = restarted[env] & !terminals[at] & !late[env];
        any_late |= late[env];
    }
    for (int64_t at = 0; any_late && at < count; at++)
        groups[at / ES_BLOCK].started[at % ES_BLOCK] += late[first + at / agents];
}

static const char *step(void *self, es_group *group, es_turn *turn) {
    const es_moves moves = {
        .reward = turn->reward, .terminated = turn->terminated, .truncated = turn->truncated};
    step_envs(self, group, group->count, 1, &moves);
    return NULL;
}

static const char *step_agents(void *self, es_run *run) {
    es_hosted *hosted = self;
    step_envs(hosted, run->groups, run->count, hosted->agents, &run->moves);
    return NULL;
}

static const char *reset(void *self, es_group *group, int lane, const uint64_t *seed) {
    es_hosted *hosted = self;
    es_env_array *array = hosted->array;
    const int64_t number = (group->row + lane - array->row) / hosted->agents;
    void *env = env_at(hosted, array, number);
    uint8_t *seeded = (uint8_t *)group->state + lane;
    if (seed || !*seeded)
        seed_env(hosted, env, seed ? *seed : es_random(&group->rng[lane]));
    if (seed && !*seed && hosted->definition->contract == 5)
        hosted->definition->seed(env, (uint32_t)es_hash(1)); /* A xorshift would stay at 0. */
    *seeded = true;
    for (int i = ES_REWARDS; i <= ES_TERMINALS; i++) {
        size_t bytes = es_hosted_bytes(hosted, i);
        memset(array->buffers[i] + (size_t)number * bytes, 0, bytes);
    }
    array->finished[number] = false;
    hosted->definition->reset(env);
    /* glibc's streams for the seeds 0 and 1 are the same, and two workers must not share one. */
    if (seed && !*seed && !hosted->alone)
        srand((uint32_t)es_hash(0));
    return NULL;
}

static void mask(void *self, es_group *group, int lane, uint64_t *bits) {
    es_hosted *hosted = self;
    const es_env_array *array = *link_to(hosted, group->row);
    const int64_t row = group->row + lane - array->row;
    const int32_t size = hosted->definition->mask_size;
    const bool finished = array->finished[row / hosted->agents];
    const char *allowed = array->buffers[ES_MASK] + row * size;
    bool any = false;
    for (int32_t action = 0; action < size; action++)
        if (allowed[action]) {
            es_allow(bits, action);
            any = true;
        }
    for (int32_t action = 0; finished && !any && action < size; action++)
        es_allow(bits, action); /* It takes one more step to start again. */
}

/* ---- Named values and the log. ---- */

static void *env_of(es_hosted *hosted, const es_group *group, int lane) {
    const es_env_array *array = *link_to(hosted, group->row);
    return env_at(hosted, array, (group->row + lane - array->row) / hosted->agents);
}

static void get(void *self, es_group *group, int lane, int32_t value, void *out) {
    es_hosted *hosted = self;
    const es_dict *all = hosted->definition->get(env_of(hosted, group, lane));
    const es_item *item = find(all, hosted->values[value]);
    memcpy(out, &(double){item ? item->value : __builtin_nan("")}, sizeof(double));
}

static const char *put(void *self, es_group *group, int lane, int32_t value, const void *in) {
    es_hosted *hosted = self;
    es_item item = {.key = hosted->putting = hosted->values[value]};
    memcpy(&item.value, in, sizeof item.value);
    *hosted->message = '\0';
    hosted->put_target = env_of(hosted, group, lane);
    if (!setjmp(hosted->escape))
        hosted->definition->put(hosted->put_target, &(es_dict){&item, 1, 1, NULL});
    if (hosted->putting)
        set_error(hosted, "my_put does not read it");
    hosted->putting = NULL;
    hosted->put_target = NULL;
    return error_of(hosted);
}

const es_dict *es_hosted_take_log(es_hosted *hosted, double *count) {
    const es_puffer_definition *definition = hosted->definition;
    double *sums = calloc(definition->log_floats, sizeof *sums);
    if (!sums)
        return NULL;
    for (es_env_array *array = hosted->arrays; array; array = array->next)
        for (int64_t i = 0; i < array->count; i++) {
            float *log = definition->log_of(env_at(hosted, array, i));
            for (size_t field = 0; field < definition->log_floats; field++)
                sums[field] += log[field];
            memset(log, 0, definition->log_floats * sizeof *log);
        }
    const es_dict *means = definition->read_log(sums, count);
    free(sums);
    return means;
}

es_driver es_hosted_driver(es_hosted *hosted) {
    const es_puffer_definition *definition = hosted->definition;
    return (es_driver){.self = hosted,
                       .state_size = 1, /* Whether the row's env has been seeded. */
                       .resets_itself = true,
                       .init = init,
                       .close = close_run,
                       .begin = begin,
                       .step = step,
                       .step_run = hosted->agents > 1 ? step_agents : NULL,
                       .reset = reset,
                       .mask = definition->has_mask ? mask : NULL,
                       .get = definition->get ? get : NULL,
                       .put = definition->put ? put : NULL};
}
