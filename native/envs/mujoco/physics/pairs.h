/* Contacts between bodies.
 *
 * These tie two links together, which the articulated-body passes cannot absorb. So their forces
 * are solved for as a small dense system, between the inward pass and the outward one. Lanes seldom
 * touch at the same pairs, so each packs its contacts into the first rows of that system. */
#ifndef MUJOCO_PAIRS_H
#define MUJOCO_PAIRS_H

#include <string.h>

#include "constraints.h"

#if PAIRS

#define CLEARANCE_ROUNDING 1e-9

static void forget_pairs(workspace *w) {
    memset(w->geom_before, 0, sizeof w->geom_before);
    memset(w->travel, 0, sizeof w->travel);
    memset(w->clear_until, 0, sizeof w->clear_until);
    w->pairs_used = 0;
}

ES_INLINE real travel_of_pair(const workspace *w, int i) {
    return w->travel[pair_geom_a[i]] + w->travel[pair_geom_b[i]];
}

static pair_contact *open_pair_contact(workspace *w) {
    pair_contact *c = &w->pairs[w->pair_count++];
    if (w->pair_count > w->pairs_used) {
        memset(c, 0, sizeof *c);
        w->pairs_used++;
    }
    c->row.weight = splat(0);
    return c;
}

/* Gives each lane in `waiting` the contact at one end of pair i, in its first free row. */
static void add_pair_contact(workspace *w, int i, int end, mask waiting) {
    const int a = pair_geom_a[i], b = pair_geom_b[i];
    real push[6];
    row found;
    touch_pair(w, i, end, push, &found);
    waiting &= found.weight > 0;
    for (int n = 0; n < PAIR_ROWS && any(waiting); n++) {
        pair_contact *c = n < w->pair_count ? &w->pairs[n] : open_pair_contact(w);
        mask here = waiting & (c->row.weight == 0);
        waiting &= ~here;
        if (!any(here))
            continue;
        c->row.weight = choose(here, found.weight, c->row.weight);
        c->row.target = choose(here, found.target, c->row.target);
        c->body_a = choose(here, splat(geom_body[a]), c->body_a);
        c->body_b = choose(here, splat(geom_body[b]), c->body_b);
        for (int k = 0; k < 6; k++)
            c->push[k] = choose(here, push[k], c->push[k]);
        for (int j = 0; j < NV; j++) {
            real sign = splat(geom_moved_by[b * NV + j] - geom_moved_by[a * NV + j]);
            c->signs[j] = choose(here, sign, c->signs[j]);
        }
    }
    w->unsolved |= waiting;
}

/* A pair is measured again only once its geoms have travelled far enough to close its gap. */
static void find_pair_contacts(workspace *w) {
    for (int i = 0; i < NGEOM; i++) {
        w->travel[i] += geom_travel(w, i, w->geom_before[i]);
        copy_geom(w, i, w->geom_before[i]);
    }
    PRESENT(PAIRS) near, touching;
    near.count = touching.count = w->pair_count = 0;
    for (int i = 0; i < PAIRS; i++)
        NOTE_IF(any(travel_of_pair(w, i) >= w->clear_until[i]), i, near);
    real gaps[PAIRS];
    EACH_PRESENT (i, near) {
        gaps[i] = pair_gap(w, i);
        w->clear_until[i] = travel_of_pair(w, i) + gaps[i] - CLEARANCE_ROUNDING;
        NOTE_IF(any(gaps[i] < 0), i, touching);
    }
    EACH_PRESENT (i, touching) {
        add_pair_contact(w, i, 1, gaps[i] < 0);
        mask twice = (gaps[i] < 0) & (pair_is_parallel(w, i) > 0);
        if (any(twice))
            add_pair_contact(w, i, -1, twice);
    }
    for (int n = 0; n < w->pair_count; n++)
        find_jacobian(w, &w->pairs[n]);
}

ES_INLINE real inner_product(const real *a, const real *b) {
    real sums[2] = {splat(0), splat(0)};
#pragma GCC unroll 32
    for (int j = 0; j < NV; j++)
        sums[j % 2] += a[j] * b[j];
    return sums[0] + sums[1];
}

/* Finds the forces of the pushing rows, and adds what they do to the net forces on the dofs.
 *
 * With A the rows' accelerations under each other's unit forces, (A + 1 / weights) forces is the
 * shortfall that the rows have without them. The matrix is factored as L D L'. A slack row gets an
 * inverse pivot of zero, which takes it out of the system. */
static void solve_pair_contacts(workspace *w) {
    real inverse_pivots[PAIR_ROWS];
#define L(i, j) w->pair_matrix[(i) * ((i) + 1) / 2 + (j)]
    for (int i = 0; i < w->pair_count; i++) {
        pair_contact *c = &w->pairs[i];
        reduce_jacobian(w, c);
        real entries[PAIR_ROWS];
        for (int j = 0; j < NV; j++)
            c->response[j] = c->net_force[j] * w->inverse_inertia[j];
        c->force = c->row.target - inner_product(c->response, w->net_force);
        for (int j = 0; j <= i; j++) {
            entries[j] = inner_product(c->response, w->pairs[j].net_force);
            for (int k = 0; k < j; k++)
                entries[j] -= entries[k] * L(j, k);
            if (j < i) {
                L(i, j) = entries[j] * inverse_pivots[j];
                c->force -= L(i, j) * w->pairs[j].force;
            }
        }
        real weight = pushing_weight(&c->row);
        inverse_pivots[i] = weight / (1 + weight * entries[i]);
    }
    for (int i = w->pair_count - 1; i >= 0; i--) {
        pair_contact *c = &w->pairs[i];
        c->force *= inverse_pivots[i];
        for (int j = i + 1; j < w->pair_count; j++)
            c->force -= L(j, i) * w->pairs[j].force;
        for (int j = 0; j < NV; j++)
            w->net_force[j] += c->force * c->net_force[j];
    }
#undef L
}

static void review_pair_contacts(workspace *w, review *r) {
    for (pair_contact *c = w->pairs; c < w->pairs + w->pair_count; c++)
        review_row(r, &c->row, inner_product(c->response, w->net_force) - c->row.target);
}

static void add_pair_wrenches(workspace *w, real (*by_body)[6]) {
    for (pair_contact *c = w->pairs; c < w->pairs + w->pair_count; c++)
        for (int body = 1; body < NBODY; body++) {
            real force = choose(c->body_b == splat(body), c->force, splat(0)) -
                         choose(c->body_a == splat(body), c->force, splat(0));
            for (int k = 0; k < 6; k++)
                by_body[body][k] += force * c->push[k];
        }
}

#endif

#endif
