/* Hosts a PufferLib 5.0 env, whose header comes first. Each of its agents has its own pointers. */
#define ES_CONTRACT 5
#include "es_wrap.h"

static const int es_action_sizes[NUM_ATNS] = ACT_SIZES;

static int es_choices(void) {
    int count = 0;
    for (int i = 0; i < NUM_ATNS; i++)
        count += es_action_sizes[i];
    return count;
}

static int32_t es_agents(const void *state) {
    const Env *env = state;
    const bool is_array = !__builtin_types_compatible_p(__typeof__(env->agents), Agent *);
    if (is_array && env->num_agents > (int)(sizeof env->agents / sizeof(Agent)))
        es_host.failed(es_host.self, "num_agents is more than its `agents` array holds");
    return env->num_agents;
}

/* It must not name the mask's field, since `envserver build` looks for uses of that. */
static void es_bind(void *state, void *const *buffers) {
    Env *env = state;
    const size_t choices = (size_t)es_choices();
    for (size_t i = 0; i < (size_t)env->num_agents; i++)
        env->agents[i] = (Agent){(obs_t *)buffers[ES_OBSERVATIONS] + i * (OBS_SIZE),
                                 (float *)buffers[ES_ACTIONS] + i * (NUM_ATNS),
                                 (float *)buffers[ES_REWARDS] + i,
                                 (float *)buffers[ES_TERMINALS] + i,
                                 memset((char *)buffers[ES_MASK] + i * choices, 1, choices),
                                 env->agents[i].policy};
}

/* An env may swap its agents' pointers, so the rows are reached through the buffers. */
static void es_step(const es_puffer_step *step) {
    const size_t rows = (size_t)(step->count * step->agents), bytes = rows * sizeof(float);
    const float *terminals = memset(step->buffers[ES_TERMINALS], 0, bytes);
    memset(step->buffers[ES_REWARDS], 0, bytes);
    memcpy(step->buffers[ES_ACTIONS], step->actions, bytes * (NUM_ATNS));
    for (int64_t i = 0; i < step->count; i++) {
        es_puffer_restarted = false;
        puf_step((Env *)step->envs + i);
        step->restarted[i] = es_puffer_restarted;
    }
    memcpy(step->rewards, step->buffers[ES_REWARDS], bytes);
    for (size_t row = 0; row < rows; row++)
        step->terminals[row] = terminals[row] != 0;
}

static void es_reset(void *env) { puf_reset(env); }
static void es_close(void *env) { puf_close(env); }
static void es_seed(void *env, uint32_t seed) { ((Env *)env)->rng = seed; }
static void es_call_my_log(Log *means, es_dict *out) { puf_log(means, out); }

#ifndef MY_VEC_INIT
static void es_init(void *env, es_dict *kwargs) { puf_init(env, es_kwargs = kwargs); }
#endif

ES_PUFFER_EXPORT envserver_pufferlib = {
    ES_PUFFER_COMMON,          .defaults = ES_PUFFER_DEFAULTS,  .observation_size = OBS_SIZE,
    .action_count = NUM_ATNS,  .action_sizes = es_action_sizes, .seed = es_seed,
    .agents = es_agents,
#ifdef MY_VEC_INIT
    .make_all = es_make_all,
#else
    .init = es_init,
#endif
#ifdef MY_VEC_CLOSE
    .close_all = es_close_all,
#endif
};

/* Every env gets a mask, but a pool has masks only if the env's code reaches it. */
__attribute__((constructor)) static void es_describe_masks(void) {
    envserver_pufferlib.mask_size = es_choices();
#ifdef ES_PUFFER_USES_MASK
    envserver_pufferlib.has_mask = es_choices() > NUM_ATNS;
#endif
}
