/* Branch-free sine and cosine. Unlike libm's they vectorise, and give the same bits on every CPU.
 */
#ifndef ENVS_TRIG_H
#define ENVS_TRIG_H

#include <math.h>
#include <string.h>

#include "envserver.h"

#define PI 3.14159265358979323846
#define MAX_ANGLE 1e9       /* The most that put accepts; sine_cosine is within 2e-7 there. */
#define MAX_SINE (1 + 1e-6) /* The most that sine_cosine returns, with its error. */

/* Adding this rounds a double to an integer, which then stands in the low bits of the sum. */
#define ROUNDER 0x1.8p52

typedef struct trig {
    double sin, cos;
} trig;

ES_INLINE uint64_t to_bits(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

ES_INLINE double from_bits(uint64_t bits) {
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Coefficients run from the constant up. Pairing them halves the chain of dependent operations. */
ES_INLINE double polynomial(const double k[8], double z) {
    double z2 = z * z;
    return (k[0] + z * k[1]) +
           z2 * ((k[2] + z * k[3]) + z2 * ((k[4] + z * k[5]) + z2 * (k[6] + z * k[7])));
}

/* Within 3e-14, plus twice the spacing of doubles at `angle`. */
ES_INLINE trig sine_cosine(double angle) {
    /* Chebyshev fits of sin(pi x) / x and cos(pi x) as polynomials in x * x, for |x| <= 1/2. */
    static const double sine[] = {
        3.1415926535897927,  -5.1677127800497855,    2.5501640398618677,    -0.599264528825224,
        0.08214587881631043, -0.0073703643265304155, 0.0004659870158043378, -2.113362735205297e-05};
    static const double cosine[] = {1,
                                    -4.934802200544648,
                                    4.05871212640455,
                                    -1.335262768072252,
                                    0.23533061156693527,
                                    -0.02580667630543047,
                                    0.0019283090826937293,
                                    -0.00010093673762780023};

    /* Each whole half turn only flips both signs. */
    double half_turns = angle * (1 / PI), rounded = half_turns + ROUNDER;
    double x = half_turns - (rounded - ROUNDER);
    uint64_t flip = to_bits(rounded) << 63;
    return (trig){from_bits(to_bits(x * polynomial(sine, x * x)) ^ flip),
                  from_bits(to_bits(polynomial(cosine, x * x)) ^ flip)};
}

/* The same direction, in [-pi, pi]. */
ES_INLINE double wrap_angle(double angle) {
    return angle - (angle * (0.5 / PI) + ROUNDER - ROUNDER) * (2 * PI);
}

#endif
