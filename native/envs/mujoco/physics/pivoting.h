/* The search for the rows that push: block principal pivoting.
 *
 * Given a guess of those rows, the accelerations are the solution of a linear system. The guess is
 * right if every pushing row is then below its target and every slack row above. If not, all the
 * wrong rows change sides, which nearly always ends in a round or two, but can go in circles. So
 * after a few rounds only the first wrong row changes. That is Murty's rule, and it always ends,
 * since the system is positive definite. */
#ifndef MUJOCO_PIVOTING_H
#define MUJOCO_PIVOTING_H

#include "workspace.h"

#ifndef BOLD_ROUNDS
#define BOLD_ROUNDS 8
#endif
#define MAX_ROUNDS 1000 /* Only the rounding errors of a diverging simulation get this far. */
#define TOLERANCE 1e-10 /* A row this close to its target is right on either side. */

typedef struct review {
    mask changed;
    mask careful; /* All ones, once only the first wrong row is to change. */
} review;

/* `surplus` is the row's acceleration less its target. */
ES_INLINE void review_row(review *r, row *row, real surplus) {
    mask wrong = choose(row->slack, -surplus, surplus) > TOLERANCE;
    wrong &= (row->weight > 0) & ~(r->changed & r->careful);
    row->slack ^= wrong;
    r->changed |= wrong;
}

#endif
