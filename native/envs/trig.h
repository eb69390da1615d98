/* Branch-free sine and cosine. Unlike libm's they vectorise, and give the same bits on every CPU.
 */
#ifndef ENVS_TRIG_H
#define ENVS_TRIG_H

#include <math.h>
#include <string.h>

#include "envserver.h"

#define PI 3.14159265358979323846
#define MAX_ANGLE 1e9 /* The most that put accepts; sine_cosine is within 1e-7 there. */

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

/* Within 1e-15 up to a million radians; beyond, within the spacing of doubles at `angle`. */
ES_INLINE trig sine_cosine(double angle) {
    double rounded = angle * (2 / PI) + ROUNDER, quarters = rounded - ROUNDER;
    /* pi/2 in two parts, the first short enough for its product to be exact. */
    double x = angle - quarters * 0x1.921fb544p0 - quarters * 0x1.0b4611a626331p-34;

    /* Chebyshev fits of (sin(x) / x - 1) / z and (cos(x) - 1) / z for |x| <= pi/4. */
    double z = x * x, z2 = z * z;
    double s = (-0.16666666666666666 + z * 0.008333333333330948) +
               z2 * ((-0.00019841269836758574 + z * 2.755731610255244e-06) +
                     z2 * (-2.5051131845003624e-08 + z * 1.5918129294866608e-10));
    double c = (-0.49999999999999967 + z * 0.04166666666663093) +
               z2 * ((-0.0013888888882127952 + z * 2.480158262335195e-05) +
                     z2 * (-2.755585551192951e-07 + z * 2.066550487012274e-09));
    uint64_t sine = to_bits(x + x * z * s), cosine = to_bits(1 + z * c);

    uint64_t quadrant = to_bits(rounded), swap = (sine ^ cosine) & -(quadrant & 1);
    return (trig){from_bits(sine ^ swap ^ (quadrant >> 1 << 63)),
                  from_bits(cosine ^ swap ^ ((quadrant + 1) >> 1 << 63))};
}

/* The same direction, in [-pi, pi]. */
ES_INLINE double wrap_angle(double angle) {
    return angle - (angle * (0.5 / PI) + ROUNDER - ROUNDER) * (2 * PI);
}

#endif
