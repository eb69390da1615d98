/* The sum and the highest of a ring's priorities. Zero means no row, so zeroed memory is an empty
 * tree. Parents are always recomputed from their children, so no error builds up. */
#ifndef ES_TREE_H
#define ES_TREE_H

#include <stddef.h>
#include <stdint.h>

#define ES_FAN 8 /* A node's children fill one cache line. */
#define ES_MAX_LEVELS 22

/* Level 0 holds the priorities, as one array under both names. The root is level `top`. */
typedef struct es_tree {
    int32_t top;
    double *sum[ES_MAX_LEVELS], *high[ES_MAX_LEVELS];
} es_tree;

/* Lays a tree out in `memory`, which may be NULL, and returns its bytes. */
size_t es_tree_place(es_tree *tree, int64_t capacity, void *memory);

/* Call one of these after writing priorities. The second uses up `slots`. */
void es_tree_refresh_range(const es_tree *tree, int64_t first, int64_t count);
void es_tree_refresh_each(const es_tree *tree, int64_t *slots, int32_t count);

/* The slot at each of `points` along the running sum. It never finds an empty one, whatever the
 * rounding, provided that the tree has a row. It uses up `points`. */
void es_tree_find(const es_tree *tree, double *points, int64_t *slots, int32_t count);

static inline double es_tree_total(const es_tree *tree) { return tree->sum[tree->top][0]; }
static inline double es_tree_highest(const es_tree *tree) { return tree->high[tree->top][0]; }

#endif
