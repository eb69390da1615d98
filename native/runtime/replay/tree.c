#include "tree.h"

#include <string.h>

size_t es_tree_place(es_tree *tree, int64_t capacity, void *memory) {
    size_t used = 0, nodes = (size_t)capacity;
    for (int32_t level = 0;; level++) {
        size_t parents = (nodes + ES_FAN - 1) / ES_FAN, padded = parents * ES_FAN;
        size_t apart = level ? padded : 0;
        if (memory) {
            tree->sum[level] = (double *)memory + used;
            tree->high[level] = tree->sum[level] + apart;
        }
        used += padded + apart;
        tree->top = level;
        if (nodes == 1)
            return used * sizeof(double);
        nodes = parents;
    }
}

static inline double higher(double a, double b) { return a > b ? a : b; }

static inline void refresh(const es_tree *tree, int32_t level, int64_t node) {
    const double *s = tree->sum[level - 1] + node * ES_FAN;
    const double *h = tree->high[level - 1] + node * ES_FAN;
    const double sum = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
    tree->high[level][node] = higher(higher(higher(h[0], h[1]), higher(h[2], h[3])),
                                     higher(higher(h[4], h[5]), higher(h[6], h[7])));
    tree->sum[level][node] = sum;
}

void es_tree_refresh_range(const es_tree *tree, int64_t first, int64_t count) {
    int64_t last = first + count - 1;
    for (int32_t level = 1; level <= tree->top; level++) {
        first /= ES_FAN;
        last /= ES_FAN;
        for (int64_t node = first; node <= last; node++)
            refresh(tree, level, node);
    }
}

/* A sample's slots ascend, so neighbours soon share a parent, which is then refreshed once. */
void es_tree_refresh_each(const es_tree *tree, int64_t *slots, int32_t count) {
    for (int32_t level = 1; level <= tree->top; level++) {
        int32_t parents = 0;
        for (int32_t i = 0; i < count; i++) {
            int64_t parent = slots[i] / ES_FAN;
            if (!parents || slots[parents - 1] != parent)
                slots[parents++] = parent;
        }
        count = parents;
        for (int32_t i = 0; i < count; i++)
            refresh(tree, level, slots[i]);
    }
}

/* Level by level for all the points, so that their cache misses overlap. */
void es_tree_find(const es_tree *tree, double *points, int64_t *slots, int32_t count) {
    memset(slots, 0, (size_t)count * sizeof *slots);
    for (int32_t level = tree->top - 1; level >= 0; level--) {
        for (int32_t i = 0; i < count; i++) {
            const double *children = tree->sum[level] + slots[i] * ES_FAN;
            double before[ES_FAN], running = 0;
            int chosen = 0;
            for (int child = 0; child < ES_FAN; child++) {
                before[child] = running;
                chosen += running <= points[i];
                running += children[child];
            }
            /* Rounding can carry a point past the last child that has a row. */
            for (chosen--; chosen > 0 && children[chosen] == 0;)
                chosen--;
            points[i] -= before[chosen];
            slots[i] = slots[i] * ES_FAN + chosen;
            if (level)
                __builtin_prefetch(tree->sum[level - 1] + slots[i] * ES_FAN);
        }
    }
}
