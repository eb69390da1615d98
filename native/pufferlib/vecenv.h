/* Hosts a PufferLib 4.0 binding. Element types come from the env's struct, not from its macros. */
#define ES_CONTRACT 4
#include "es_wrap.h"

typedef es_item DictItem;
typedef es_dict Dict;

static inline Dict *create_dict(int capacity) {
    (void)capacity; /* It grows as needed. */
    return es_allocated(calloc(1, sizeof(Dict)));
}

static inline DictItem *dict_get(Dict *dict, const char *key) { return es_require(dict, key); }
static inline DictItem *dict_get_unsafe(Dict *dict, const char *key) { return es_find(dict, key); }

static inline void dict_set(Dict *dict, const char *key, double value) {
    es_place(dict, key)->value = value;
}

static inline void dict_set_int(Dict *dict, const char *key, int value) {
    es_place(dict, key)->value = value;
}

static inline void dict_set_ptr(Dict *dict, const char *key, void *ptr) {
    es_place(dict, key)->ptr = ptr;
}

void my_init(Env *env, Dict *kwargs);
void my_log(Log *log, Dict *out);

/* Early bindings, which have OBS_TYPE, may lack the field. `envserver build` looks for it. */
#if !defined(OBS_TYPE) || defined(ES_PUFFER_HAS_RNG)
static void es_seed(void *env, uint32_t seed) { ((Env *)env)->rng = seed; }
#else
#define es_seed NULL
#endif

static int32_t es_agents(const void *env) { return ((const Env *)env)->num_agents; }
static void es_call_my_log(Log *means, es_dict *out) { my_log(means, out); }

#ifndef MY_VEC_INIT
static void es_init(void *env, es_dict *kwargs) { my_init(env, es_kwargs = kwargs); }
#endif

/* An env with MY_USES_PERM finds its agents' rows in this, which here has that env's alone. */
typedef struct StaticVec {
    void *observations;
    float *actions, *rewards, *terminals;
    unsigned char *action_mask;
    int *agent_perm; /* NULL: the rows are in the agents' order. */
} StaticVec;

static inline size_t obs_element_size(void) { return sizeof *ES_FIELD(observations); }

#ifdef MY_USES_PERM
void my_setup_perm(StaticVec *vec, Env *env, int slot_base);
static void es_bind_agents(void *env, void *const *buffers) {
    es_bind(env, buffers);
    if (!es_agents(env)) /* It has yet to be through my_init. */
        return;
    StaticVec *vec = es_allocated(malloc(sizeof *vec)); /* The env may keep it. */
    *vec = (StaticVec){buffers[ES_OBSERVATIONS], buffers[ES_ACTIONS], buffers[ES_REWARDS],
                       buffers[ES_TERMINALS],    buffers[ES_MASK],    NULL};
    my_setup_perm(vec, env, 0);
}
#define es_bind es_bind_agents
#endif

#ifdef MY_SHARED
void *my_shared(Env *env, Dict *kwargs);
void my_shared_close(Env *env) __attribute__((weak));
static void *es_share(es_dict *kwargs) {
    return my_shared(es_allocated(calloc(1, sizeof(Env))), es_kwargs = kwargs);
}
static void es_unshare(void *env) {
    if (my_shared_close)
        my_shared_close(env);
}
#endif

#ifdef MY_GET
void *my_get(Env *env, Dict *out);
static const es_dict *es_get(void *env) {
    my_get(env, es_fresh_output());
    return &es_output;
}
#endif

#ifdef MY_PUT
int my_put(Env *env, Dict *kwargs);
static void es_put(void *env, es_dict *kwargs) {
    if (my_put(env, es_kwargs = kwargs))
        es_host.failed(es_host.self, "my_put refused the value");
}
#endif

static const int es_action_sizes[NUM_ATNS] = ACT_SIZES;

ES_PUFFER_EXPORT envserver_pufferlib = {
    ES_PUFFER_COMMON,
    .observation_size = OBS_SIZE,
    .action_count = NUM_ATNS,
    .action_sizes = es_action_sizes,
    .seed = es_seed,
    .agents = es_agents,
#ifdef MY_ACTION_MASK
    .mask_size = MY_ACTION_MASK,
    .has_mask = true,
#endif
#ifdef MY_VEC_INIT
    .make_all = es_make_all,
#else
    .init = es_init,
#endif
#ifdef MY_VEC_CLOSE
    .close_all = es_close_all,
#endif
#ifdef MY_SHARED
    .share = es_share,
    .unshare = es_unshare,
#endif
#ifdef MY_GET
    .get = es_get,
#endif
#ifdef MY_PUT
    .put = es_put,
#endif
};
