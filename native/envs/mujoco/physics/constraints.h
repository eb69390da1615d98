/* Limits and floor contacts: which exist, and the loads that they put on dofs and links.
 *
 * A constraint is worked on if any lane has it. In the other lanes its weight is zero, so it adds
 * exact zeros there, and no env can tell who its neighbours are. */
#ifndef MUJOCO_CONSTRAINTS_H
#define MUJOCO_CONSTRAINTS_H

#include "pivoting.h"
#include "workspace.h"

#define EACH_PRESENT(i, list)                                                                      \
    for (int n_ = 0, i; n_ < (list).count && (i = (list).index[n_], true); n_++)

/* Without a branch, which would often be mispredicted. */
#define NOTE_IF(condition, i, list)                                                                \
    ((list).index[(list).count] = (short)(i), (list).count += (condition))

#if LIMITS

static void find_limits(workspace *w) {
    EACH_PRESENT (i, w->at_limit)
        w->limit_inertia[limit_dof[i]] = w->limit_force[limit_dof[i]] = splat(0);
    w->at_limit.count = 0;
    for (int i = 0; i < LIMITS; i++)
        NOTE_IF(any(limit_gap(w, i) < 0), i, w->at_limit);
    EACH_PRESENT (i, w->at_limit)
        touch_limit(w, i);
}

static void load_limits(workspace *w) {
    EACH_PRESENT (i, w->at_limit) {
        const limit *l = &w->limits[i];
        w->limit_inertia[limit_dof[i]] = pushing_weight(&l->row);
        w->limit_force[limit_dof[i]] = pushing_weight(&l->row) * l->row.target * l->side;
    }
}

static void review_limits(workspace *w, review *r) {
    EACH_PRESENT (i, w->at_limit) {
        limit *l = &w->limits[i];
        review_row(r, &l->row, l->side * w->qacc[limit_dof[i]] - l->row.target);
    }
}

#endif

#if FLOOR_POINTS

static void find_floor_contacts(workspace *w) {
    w->on_floor.count = 0;
    for (int i = 0; i < FLOOR_POINTS; i++)
        NOTE_IF(any(floor_gap(w, i) < 0), i, w->on_floor);
    EACH_PRESENT (i, w->on_floor)
        touch_floor(w, i, &w->floor[i]);
}

static void load_links(workspace *w) {
    static const load no_load;
    for (int link = 0; link < LINKS; link++)
        w->load_on[link] = &no_load;
    EACH_PRESENT (i, w->on_floor) {
        const int link = floor_link[i];
        load_floor(w, &w->floor[i], w->load_on[link], &w->loads[link]);
        w->load_on[link] = &w->loads[link];
    }
}

static void review_floor_contacts(workspace *w, review *r) {
    EACH_PRESENT (i, w->on_floor) {
        real surplus[FLOOR_ROWS];
        floor_surplus(w, &w->floor[i], w->link_acceleration[floor_link[i]], surplus);
#pragma GCC unroll 4
        for (int k = 0; k < FLOOR_ROWS; k++)
            review_row(r, &w->floor[i].rows[k], surplus[k]);
    }
}

static void add_floor_wrenches(workspace *w, real (*by_body)[6]) {
    EACH_PRESENT (i, w->on_floor)
        add_floor_wrench(w, &w->floor[i], w->link_acceleration[floor_link[i]],
                         by_body[geom_body[floor_geom[i]]]);
}

#endif

#endif
