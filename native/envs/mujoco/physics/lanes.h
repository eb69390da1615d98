/* A `real` is one number in each of LANES envs. The compiler's flags choose the width.
 *
 * Every operation here is rounded exactly as IEEE 754 says, so every width gives the same bits. */
#ifndef MUJOCO_LANES_H
#define MUJOCO_LANES_H

#include <stdbool.h>
#include <stdint.h>

#include "envserver.h"

#if defined(__AVX512F__)
#define LANES 8
#elif defined(__AVX2__)
#define LANES 4
#else
#define LANES 2
#endif

typedef double real __attribute__((vector_size(8 * LANES)));
typedef int64_t mask __attribute__((vector_size(8 * LANES))); /* All ones where true. */

#define splat(x) ((double)(x) - (real){0})

ES_INLINE real choose(mask where, real then, real otherwise) {
    return (real)((where & (mask)then) | (~where & (mask)otherwise));
}

ES_INLINE real magnitude(real x) { return (real)((mask)x & INT64_MAX); }

/* Single instructions that C cannot ask for. <immintrin.h> has them, but reading it would take
 * longer than compiling most models. */
#if defined(__AVX2__)

ES_INLINE real square_root(real x) {
    __asm__("vsqrtpd %0, %0" : "+v"(x));
    return x;
}

ES_INLINE real least(real a, real b) {
    real result;
    __asm__("vminpd %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    return result;
}

ES_INLINE real greatest(real a, real b) {
    real result;
    __asm__("vmaxpd %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    return result;
}

ES_INLINE bool any(mask m) {
#if LANES == 8
    return __builtin_ia32_cvtq2mask512((long long __attribute__((vector_size(64))))m);
#else
    return __builtin_ia32_movmskpd256((real)m);
#endif
}

#else

ES_INLINE real square_root(real x) { return (real){__builtin_sqrt(x[0]), __builtin_sqrt(x[1])}; }
ES_INLINE real least(real a, real b) { return choose(a < b, a, b); }
ES_INLINE real greatest(real a, real b) { return choose(a > b, a, b); }
ES_INLINE bool any(mask m) { return m[0] | m[1]; }

#endif

#endif
