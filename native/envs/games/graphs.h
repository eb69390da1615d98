/* A read-only set of undirected graphs, generated or copied from the user's edge arrays. */
#ifndef ENVS_GRAPHS_H
#define ENVS_GRAPHS_H

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "envserver.h"

enum { MAX_NODES = 65536, MAX_TOTAL_NODES = 10000000, MAX_TOTAL_EDGES = 40000000 };
enum { ATTACHMENTS = 4 }; /* Barabasi-Albert's m. */

/* Node v's neighbours run from neighbours[starts[v]] to just before neighbours[starts[v + 1]]. */
typedef struct graph {
    int32_t num_nodes, num_edges;
    int32_t *ends; /* Two per edge. */
    int32_t *starts, *neighbours;
} graph;

/* One allocation: this header, the graphs, their edge lists, and then all their integers. */
typedef struct graph_set {
    int32_t count, max_nodes;
    double id_bounds[3]; /* No graph, the first and the last, for the spec to point at. */
    es_array *edge_lists;
    int32_t *spare;
    graph graphs[];
} graph_set;

__attribute__((format(printf, 1, 2))) static const char *refuse(const char *format, ...) {
    static char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return message;
}

static const char *reserve_graphs(long long count, long long nodes, long long edges,
                                  graph_set **out) {
    if (nodes > MAX_TOTAL_NODES || edges > MAX_TOTAL_EDGES)
        return refuse("the graphs could hold %lld nodes and %lld edges in all, and the limits are "
                      "%d and %d; use fewer or smaller graphs",
                      nodes, edges, MAX_TOTAL_NODES, MAX_TOTAL_EDGES);
    graph_set *set = calloc(1, sizeof *set + (size_t)count * (sizeof(graph) + sizeof(es_array)) +
                                   (size_t)(4 * edges + nodes + count) * sizeof(int32_t));
    if (!set)
        return "there is not enough memory for the graphs; use fewer or smaller ones";
    set->id_bounds[0] = -1;
    set->id_bounds[2] = (double)(count - 1);
    set->edge_lists = (es_array *)(set->graphs + count);
    set->spare = (int32_t *)(set->edge_lists + count);
    *out = set;
    return NULL;
}

/* The caller fills in `ends`, and then calls link_neighbours. */
static graph *add_graph(graph_set *set, int32_t num_nodes, int32_t num_edges) {
    int32_t *ends = set->spare, *neighbours = ends + 2 * num_edges,
            *starts = neighbours + 2 * num_edges;
    set->spare = starts + num_nodes + 1;
    if (num_nodes > set->max_nodes)
        set->max_nodes = num_nodes;
    set->edge_lists[set->count] = (es_array){ES_INT32, 2, {num_edges, 2}, ends};
    set->graphs[set->count] = (graph){num_nodes, num_edges, ends, starts, neighbours};
    return &set->graphs[set->count++];
}

static void link_neighbours(graph *g) {
    for (int32_t i = 0; i < 2 * g->num_edges; i++)
        g->starts[g->ends[i]]++;
    for (int32_t node = 0; node < g->num_nodes; node++)
        g->starts[node + 1] += g->starts[node];
    for (int32_t i = 0; i < 2 * g->num_edges; i++)
        g->neighbours[--g->starts[g->ends[i]]] = g->ends[i ^ 1];
}

/* Starts from a star. A random end of a random edge is a node drawn in proportion to its degree. */
static void attach_by_degree(graph *g, es_rng *rng) {
    int32_t *ends = g->ends, filled = 0;
    for (int32_t leaf = 1; leaf <= ATTACHMENTS; leaf++) {
        ends[filled++] = 0;
        ends[filled++] = leaf;
    }
    for (int32_t node = ATTACHMENTS + 1; node < g->num_nodes; node++) {
        int32_t earlier = filled;
        while (filled < earlier + 2 * ATTACHMENTS) {
            int32_t target = ends[es_below(rng, (uint32_t)earlier)];
            bool repeated = false;
            for (int32_t i = earlier; i < filled; i += 2)
                repeated |= ends[i] == target;
            if (!repeated) {
                ends[filled++] = target;
                ends[filled++] = node;
            }
        }
    }
}

/* Each graph has its own stream, so asking for more graphs leaves the first ones as they were. */
static const char *generate_graphs(int32_t count, int32_t min_nodes, int32_t max_nodes,
                                   uint64_t seed, graph_set **out) {
    if (min_nodes > max_nodes)
        return refuse("min_nodes (%d) is above max_nodes (%d); set both", min_nodes, max_nodes);
    long long nodes = (long long)count * max_nodes;
    const char *error = reserve_graphs(count, nodes, ATTACHMENTS * nodes, out);
    if (error)
        return error;
    (*out)->max_nodes = max_nodes; /* The spaces must not depend on the sizes that were drawn. */
    for (int32_t id = 0; id < count; id++) {
        es_rng rng = es_seeded(es_hash(seed) + (uint64_t)id);
        int32_t size = min_nodes + (int32_t)es_below(&rng, (uint32_t)(max_nodes - min_nodes + 1));
        graph *g = add_graph(*out, size, ATTACHMENTS * (size - ATTACHMENTS));
        attach_by_degree(g, &rng);
        link_neighbours(g);
    }
    return NULL;
}

static const char *check_edges(const es_array *edges, long long id) {
    const int64_t *ends = edges->data;
    if (edges->ndim != 2 || edges->shape[1] != 2)
        return refuse("graphs[%lld] must have shape (E, 2), with one row of two node numbers per "
                      "edge; give a list of such arrays",
                      id);
    if (edges->shape[0] == 0)
        return refuse("graphs[%lld] has no edges, so there is nothing to cover; leave it out", id);
    for (long long i = 0; i < 2 * edges->shape[0]; i++)
        if (ends[i] < 0 || ends[i] >= MAX_NODES)
            return refuse(
                "graphs[%lld] has node %lld in edge %lld; number the nodes from 0 to at most %d",
                id, (long long)ends[i], i / 2, MAX_NODES - 1);
    return NULL;
}

static int32_t count_nodes(const es_array *edges) {
    const int64_t *ends = edges->data;
    int64_t last = 0;
    for (int64_t i = 0; i < 2 * edges->shape[0]; i++)
        last = ends[i] > last ? ends[i] : last;
    return (int32_t)last + 1;
}

/* `lists` hold int64. */
static const char *copy_graphs(const es_array *lists, int64_t count, graph_set **out) {
    long long nodes = 0, edges = 0;
    for (int64_t id = 0; id < count; id++) {
        const char *error = check_edges(&lists[id], id);
        if (error)
            return error;
        nodes += count_nodes(&lists[id]);
        edges += lists[id].shape[0];
    }
    const char *error = reserve_graphs(count, nodes, edges, out);
    if (error)
        return error;
    for (int64_t id = 0; id < count; id++) {
        const int64_t *ends = lists[id].data;
        graph *g = add_graph(*out, count_nodes(&lists[id]), (int32_t)lists[id].shape[0]);
        for (int32_t i = 0; i < 2 * g->num_edges; i++)
            g->ends[i] = (int32_t)ends[i];
        link_neighbours(g);
    }
    return NULL;
}

#endif
