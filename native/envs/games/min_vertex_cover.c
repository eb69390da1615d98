/* MinVertexCover-v0: pick as few nodes of a graph as will touch every edge. */
#include <string.h>

#include "canvas.h"
#include "envserver.h"
#include "graphs.h"
#include "trig.h"

enum { NUM_GRAPHS, MIN_NODES_OPTION, MAX_NODES_OPTION, GRAPH_SEED, GRAPHS };
enum { GRAPH_FIELD, PICKED_FIELD };
enum { COVER_SIZE, COVER_FRACTION };
enum { SIDE = 500, MAX_DRAWN_EDGES = 10000 };

typedef struct cover {
    int32_t graph, pinned; /* `pinned` is the graph of every later episode, or -1. */
    int32_t num_picked, num_legal;
    uint64_t legal[]; /* A bit per node; after it, an int32 per node: its uncovered edges. */
} cover;

static size_t mask_words(const graph_set *set) { return ((size_t)set->max_nodes + 63) / 64; }

static int32_t *uncovered_edges(const es_env *env) {
    return (int32_t *)(((cover *)env->state)->legal + mask_words(env->shared));
}

static const char *setup(const es_value *options, es_spec *spec, void **shared) {
    graph_set *set = NULL;
    const char *error = options[GRAPHS].count
                            ? copy_graphs(options[GRAPHS].arrays, options[GRAPHS].count, &set)
                            : generate_graphs((int32_t)options[NUM_GRAPHS].number,
                                              (int32_t)options[MIN_NODES_OPTION].number,
                                              (int32_t)options[MAX_NODES_OPTION].number,
                                              (uint64_t)options[GRAPH_SEED].number, &set);
    if (error)
        return error;
    *shared = set;
    spec->values[0].lows = &set->id_bounds[0];
    spec->obs[GRAPH_FIELD].lows = &set->id_bounds[1];
    spec->obs[GRAPH_FIELD].highs = spec->values[0].highs = &set->id_bounds[2];
    spec->obs[PICKED_FIELD].shape[0] = spec->actions.n = set->max_nodes;
    /* Legal play ends sooner: this stops a policy that wastes picks while masks are off. */
    spec->max_episode_steps = set->max_nodes + 1;
    spec->state_size =
        sizeof(cover) + sizeof(uint64_t) * (mask_words(set) + ((size_t)set->max_nodes + 1) / 2);
    spec->tables[0].arrays = set->edge_lists;
    spec->tables[0].count = set->count;
    return NULL;
}

static const char *init(es_env *env) {
    ((cover *)env->state)->pinned = -1;
    return NULL;
}

static void reset(es_env *env) {
    const graph_set *set = env->shared;
    cover *state = env->state;
    int32_t *uncovered = uncovered_edges(env);
    state->graph =
        state->pinned >= 0 ? state->pinned : (int32_t)es_below(env->rng, (uint32_t)set->count);
    state->num_picked = state->num_legal = 0;
    memset(state->legal, 0, mask_words(set) * sizeof(uint64_t));
    memset(uncovered, 0, (size_t)set->max_nodes * sizeof(int32_t));

    const graph *g = &set->graphs[state->graph];
    for (int32_t node = 0; node < g->num_nodes; node++) {
        uncovered[node] = g->starts[node + 1] - g->starts[node];
        if (uncovered[node]) {
            es_allow(state->legal, node);
            state->num_legal++;
        }
    }
    *(int32_t *)env->obs[GRAPH_FIELD] = state->graph;
    memset(env->obs[PICKED_FIELD], 0, (size_t)set->max_nodes);
}

static void step(es_env *env) {
    const graph_set *set = env->shared;
    cover *state = env->state;
    const graph *g = &set->graphs[state->graph];
    int32_t *uncovered = uncovered_edges(env), node = *env->action;
    *env->reward = -1;
    if (!uncovered[node])
        return;

    ((uint8_t *)env->obs[PICKED_FIELD])[node] = 1;
    uncovered[node] = 0;
    state->legal[node / 64] ^= UINT64_C(1) << node % 64;
    int32_t num_legal = state->num_legal - 1;
    /* A neighbour at zero was picked, and that covered the edge already. Whether it was is too
     * random for a branch. */
    for (int32_t i = g->starts[node], end = g->starts[node + 1]; i < end; i++) {
        uint32_t neighbour = (uint32_t)g->neighbours[i];
        int32_t before = uncovered[neighbour];
        uncovered[neighbour] = before - (before > 0);
        state->legal[neighbour / 64] ^= (uint64_t)(before == 1) << neighbour % 64;
        num_legal -= before == 1;
    }
    state->num_legal = num_legal;
    state->num_picked++;

    if (num_legal == 0) {
        env->terminated = true;
        es_log(env->log, COVER_SIZE, state->num_picked);
        es_log(env->log, COVER_FRACTION, (double)state->num_picked / g->num_nodes);
    }
}

static void mask(const es_env *env, uint64_t *bits) {
    memcpy(bits, ((const cover *)env->state)->legal, mask_words(env->shared) * sizeof(uint64_t));
}

static void get(const es_env *env, int32_t value, void *out) {
    (void)value;
    *(int32_t *)out = ((const cover *)env->state)->pinned;
}

static void put(es_env *env, int32_t value, const void *in) {
    (void)value;
    ((cover *)env->state)->pinned = *(const int32_t *)in;
}

/* All of the state follows from the graph and the picked nodes, so this works it out again. */
static const char *check_state(const es_env *env) {
    const graph_set *set = env->shared;
    const cover *state = env->state;
    if (state->graph < 0 || state->graph >= set->count || state->pinned < -1 ||
        state->pinned >= set->count || *(const int32_t *)env->obs[GRAPH_FIELD] != state->graph)
        return "an env is on a graph that this pool does not have";

    const graph *g = &set->graphs[state->graph];
    const uint8_t *picked = env->obs[PICKED_FIELD];
    const int32_t *uncovered = uncovered_edges(env);
    int32_t num_picked = 0, num_legal = 0;
    bool agrees = true;
    for (int32_t node = 0; node < set->max_nodes; node++) {
        int32_t edges = 0;
        if (node < g->num_nodes && !picked[node])
            for (int32_t i = g->starts[node]; i < g->starts[node + 1]; i++)
                edges += !picked[g->neighbours[i]];
        agrees &= picked[node] <= (node < g->num_nodes) && uncovered[node] == edges &&
                  (state->legal[node / 64] >> node % 64 & 1) == (edges > 0);
        num_picked += picked[node];
        num_legal += edges > 0;
    }
    if (!agrees || num_picked != state->num_picked || num_legal != state->num_legal)
        return "an env's uncovered edges do not follow from its picked nodes";
    return NULL;
}

static point on_ring(const graph *g, int32_t node) {
    return point_toward((point){SIDE / 2, SIDE / 2}, 2 * PI * node / g->num_nodes, 0.46 * SIDE);
}

static void render(const es_env *env, uint8_t *rgb) {
    const graph_set *set = env->shared;
    const graph *g = &set->graphs[((const cover *)env->state)->graph];
    const uint8_t *picked = env->obs[PICKED_FIELD];
    canvas picture = blank_canvas(rgb, SIDE, SIDE, PAPER);
    int32_t stride = (g->num_edges - 1) / MAX_DRAWN_EDGES + 1;
    for (int covered = 1; covered >= 0; covered--) /* Uncovered edges go on top. */
        for (int32_t edge = 0; edge < g->num_edges; edge += stride) {
            int32_t a = g->ends[2 * edge], b = g->ends[2 * edge + 1];
            if ((picked[a] | picked[b]) == covered)
                draw_line(picture, on_ring(g, a), on_ring(g, b), covered ? 0.2 : 0.6,
                          covered ? GREY : RED);
        }
    double radius = fmin(fmax((double)SIDE / g->num_nodes, 1), 10);
    for (int32_t node = 0; node < g->num_nodes; node++)
        draw_disc(picture, on_ring(g, node), radius, picked[node] ? BLUE : GREY);
}

ES_EXPORT(.name = "MinVertexCover-v0", .summary = "Cover every edge of a graph with few nodes",
          .spec = {.obs = {[GRAPH_FIELD] = {.name = "graph", .dtype = ES_INT32},
                           [PICKED_FIELD] = {.name = "picked", .dtype = ES_UINT8, .high = 1}},
                   .values = {{.name = "graph", .dtype = ES_INT32}},
                   .tables = {{.name = "graphs"}},
                   .log = {[COVER_SIZE] = "cover_size", [COVER_FRACTION] = "cover_fraction"},
                   .render_height = SIDE,
                   .render_width = SIDE},
          .options = {{"num_graphs", ES_INTEGER, 100, .min = 1, .max = 1e6,
                       .help = "How many graphs to generate"},
                      {"min_nodes", ES_INTEGER, 50, .min = ATTACHMENTS + 1, .max = MAX_NODES,
                       .help = "The fewest nodes in a generated graph"},
                      {"max_nodes", ES_INTEGER, 100, .min = ATTACHMENTS + 1, .max = MAX_NODES,
                       .help = "The most nodes in a generated graph"},
                      {"graph_seed", ES_INTEGER, 0, .max = 0x1p53 - 1,
                       .help = "Chooses the generated graphs"},
                      {"graphs", ES_ARRAYS, .dtype = ES_INT64,
                       .help = "Your own (E, 2) edge arrays, in place of generated graphs"}},
          .setup = setup, .teardown = free, .init = init, .reset = reset, .step = step,
          .mask = mask, .get = get, .put = put, .render = render, .plain_state = true,
          .check_state = check_state);
