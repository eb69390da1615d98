/* An env's observations are its rows of the segment. Its other buffers are private, so that it may
 * write to its actions and read back its terminals. */
#include "hosted.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SLACK_BYTES 64

struct es_herd {
    es_herd *next;
    int64_t row, count; /* The first row, and the number of envs. */
    char *envs, *buffers[ES_PUFFER_BUFFERS];
    float *actions, *rewards;      /* Per row. */
    uint8_t *terminals;            /* Per row. */
    uint8_t *restarted, *finished; /* Per env. Finished: it ended, and has yet to call c_reset. */
    uint8_t *late;                 /* Per env: this step only made up for that. */
};

static const char *say(es_hosted *hosted, const char *message) {
    if (!*hosted->message)
        snprintf(hosted->message, sizeof hosted->message, "%s", message);
    return hosted->message;
}

static const char *verdict(es_hosted *hosted) { return *hosted->message ? hosted->message : NULL; }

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
    const es_item *now =
        hosted->patient && definition->get ? find(definition->get(hosted->patient), key) : NULL;
    if (now)
        return now->value;
    snprintf(hosted->message, sizeof hosted->message, "the env also needs '%s'", key);
    longjmp(hosted->escape, 1);
}

static void failed(void *self, const char *message) { say(self, message); }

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

static void *env_at(const es_hosted *hosted, const es_herd *herd, int64_t number) {
    return herd->envs + (size_t)number * hosted->definition->env_bytes;
}

static void bind(const es_hosted *hosted, const es_herd *herd, int64_t number) {
    void *buffers[ES_PUFFER_BUFFERS];
    for (int i = 0; i < ES_PUFFER_BUFFERS; i++)
        buffers[i] = herd->buffers[i] + (size_t)number * es_hosted_bytes(hosted, i);
    hosted->definition->bind(env_at(hosted, herd, number), buffers);
}

static void *zeroed(es_hosted *hosted, int64_t count, size_t bytes) {
    void *memory = calloc(1, (size_t)count * bytes + SLACK_BYTES);
    if (!memory) {
        say(hosted, "there is not enough memory for the envs");
        longjmp(hosted->escape, 1);
    }
    return memory;
}

static void make_herd(es_hosted *hosted, const es_run *run) {
    const es_puffer_definition *definition = hosted->definition;
    es_herd *herd = zeroed(hosted, 1, sizeof *herd);
    herd->row = run->row;
    herd->count = run->count / hosted->agents;
    herd->buffers[ES_OBSERVATIONS] =
        (char *)hosted->rows->obs[0] + (size_t)run->row * hosted->rows->obs_bytes[0];
    for (int i = ES_ACTIONS; i < ES_PUFFER_BUFFERS; i++)
        herd->buffers[i] = zeroed(hosted, herd->count, es_hosted_bytes(hosted, i));
    herd->actions = zeroed(hosted, run->count * hosted->action_size, sizeof(float));
    herd->rewards = zeroed(hosted, run->count, sizeof(float));
    herd->terminals = zeroed(hosted, run->count, 1);
    herd->restarted = zeroed(hosted, herd->count, 1);
    herd->finished = zeroed(hosted, herd->count, 1);
    herd->late = zeroed(hosted, herd->count, 1);

    es_hosted_share(hosted);
    if (definition->make_all) {
        int32_t made = 0;
        srand((uint32_t)(hosted->seed * hosted->pool_envs + run->index / hosted->agents));
        herd->envs = definition->make_all(&hosted->kwargs, (int32_t)run->count, &made);
        if (!herd->envs || made != herd->count)
            say(hosted, "my_vec_init did not make one env for each `agents` rows");
    } else {
        herd->envs = zeroed(hosted, herd->count, definition->env_bytes);
    }
    for (int64_t i = 0; i < herd->count && !verdict(hosted); i++) {
        bind(hosted, herd, i);
        if (definition->init)
            es_hosted_init(hosted, env_at(hosted, herd, i), run->index / hosted->agents + i);
        if (definition->contract == 4)
            bind(hosted, herd, i);
        if (definition->agents && definition->agents(env_at(hosted, herd, i)) != hosted->agents)
            say(hosted, "its envs differ in num_agents; a pool needs them all alike");
    }
    if (!verdict(hosted)) {
        herd->next = hosted->herds;
        hosted->herds = herd;
    }
}

static const char *init(void *self, const es_rows *rows, es_run *run) {
    es_hosted *hosted = self;
    hosted->rows = rows;
    *hosted->message = '\0';
    *hosted->definition->host = (es_puffer_host){hosted, asked, missing, failed};
    if (!setjmp(hosted->escape))
        make_herd(hosted, run);
    return verdict(hosted);
}

static es_herd **link_to(es_hosted *hosted, int64_t row) {
    es_herd **link = &hosted->herds;
    while (row < (*link)->row || row >= (*link)->row + (*link)->count * hosted->agents)
        link = &(*link)->next;
    return link;
}

static void close_run(void *self, es_run *run) {
    es_hosted *hosted = self;
    const es_puffer_definition *definition = hosted->definition;
    es_herd **link = link_to(hosted, run->row), *herd = *link;
    *link = herd->next;
    for (int64_t i = 0; i < herd->count; i++)
        definition->close(env_at(hosted, herd, i));
    if (definition->close_all)
        definition->close_all(herd->envs);
    if (!hosted->herds && definition->unshare)
        definition->unshare(herd->envs);
    hosted->shared &= hosted->herds != NULL;
    /* The rest is left to the process's exit: some envs free their buffers in c_close. */
}

/* ---- Stepping. ---- */

static const char *begin(void *self, es_run *run, es_op op) {
    es_hosted *hosted = self;
    (void)op;
    hosted->herd = *link_to(hosted, run->row);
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
ES_INLINE void note_endings(es_herd *herd, int64_t first, int64_t stop, int32_t agents) {
    uint8_t *restrict late = herd->late, *restrict finished = herd->finished;
    const uint8_t *restrict restarted = herd->restarted, *restrict terminals = herd->terminals;
    for (int64_t i = first; i < stop; i++) {
        uint8_t all = 1;
        for (int32_t agent = 0; agent < agents; agent++)
            all &= terminals[i * agents + agent];
        late[i] = finished[i] & restarted[i];
        finished[i] = all & !restarted[i];
    }
}

/* A group may end within an env. Each env is stepped with the group that has its first row. */
ES_INLINE void step_envs(es_hosted *hosted, es_group *group, es_turn *turn, int32_t agents) {
    es_herd *herd = hosted->herd;
    const int64_t offset = group->row - herd->row, count = group->count;
    const int64_t first = (offset + agents - 1) / agents;
    const int64_t stop = (offset + count + agents - 1) / agents, row = first * agents;
    take_actions(hosted, herd->actions, herd->row + row, (stop - first) * agents);
    hosted->definition->step(&(es_puffer_step){
        env_at(hosted, herd, first), stop - first, agents, hosted->action_size, herd->actions,
        herd->rewards + row, herd->terminals + row, herd->restarted + first});
    note_endings(herd, first, stop, agents);

    memcpy(turn->reward, herd->rewards + offset, (size_t)count * sizeof(float));
    const uint8_t *restrict terminals = herd->terminals + offset;
    const uint8_t *restrict restarted = herd->restarted, *restrict late = herd->late;
    uint8_t any_late = 0;
    for (int64_t lane = 0; lane < count; lane++) {
        int64_t env = (offset + lane) / agents;
        /* A restart leaves nothing to bootstrap from, so it terminates even with no terminal. */
        turn->terminated[lane] = (terminals[lane] | restarted[env]) & !late[env];
        turn->truncated[lane] = restarted[env] & !terminals[lane] & !late[env];
        any_late |= late[env];
    }
    for (int64_t lane = 0; any_late && lane < count; lane++)
        group->started[lane] += late[(offset + lane) / agents];
}

static const char *step(void *self, es_group *group, es_turn *turn) {
    es_hosted *hosted = self;
    if (hosted->agents == 1)
        step_envs(hosted, group, turn, 1);
    else
        step_envs(hosted, group, turn, hosted->agents);
    return NULL;
}

static const char *reset(void *self, es_group *group, int lane, const uint64_t *seed) {
    es_hosted *hosted = self;
    es_herd *herd = hosted->herd;
    const int64_t row = group->row + lane - herd->row, number = row / hosted->agents;
    if (row % hosted->agents)
        return NULL;
    void *env = env_at(hosted, herd, number);
    uint8_t *seeded = (uint8_t *)group->state + lane;
    if (seed || !*seeded)
        seed_env(hosted, env, seed ? *seed : es_random(&group->rng[lane]));
    *seeded = true;
    for (int i = ES_REWARDS; i <= ES_TERMINALS; i++) {
        size_t bytes = es_hosted_bytes(hosted, i);
        memset(herd->buffers[i] + (size_t)number * bytes, 0, bytes);
    }
    herd->finished[number] = false;
    hosted->definition->reset(env);
    /* glibc's streams for the seeds 0 and 1 are the same, and two workers must not share one. */
    if (seed && !*seed && !hosted->alone)
        srand((uint32_t)es_hash(0));
    return NULL;
}

static void mask(void *self, es_group *group, int lane, uint64_t *bits) {
    es_hosted *hosted = self;
    const es_herd *herd = *link_to(hosted, group->row);
    const int64_t row = group->row + lane - herd->row;
    const int32_t size = hosted->definition->mask_size;
    const bool finished = herd->finished[row / hosted->agents];
    const char *allowed = herd->buffers[ES_MASK] + row * size;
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
    const es_herd *herd = *link_to(hosted, group->row);
    return env_at(hosted, herd, (group->row + lane - herd->row) / hosted->agents);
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
    hosted->patient = env_of(hosted, group, lane);
    if (!setjmp(hosted->escape))
        hosted->definition->put(hosted->patient, &(es_dict){&item, 1, 1});
    if (hosted->putting)
        say(hosted, "my_put does not read it");
    hosted->putting = NULL;
    hosted->patient = NULL;
    return verdict(hosted);
}

const es_dict *es_hosted_take_log(es_hosted *hosted, double *count) {
    const es_puffer_definition *definition = hosted->definition;
    double *sums = calloc(definition->log_floats, sizeof *sums);
    if (!sums)
        return NULL;
    for (es_herd *herd = hosted->herds; herd; herd = herd->next)
        for (int64_t i = 0; i < herd->count; i++) {
            float *log = definition->log_of(env_at(hosted, herd, i));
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
                       .reset = reset,
                       .mask = definition->mask_size ? mask : NULL,
                       .get = definition->get ? get : NULL,
                       .put = definition->put ? put : NULL};
}
