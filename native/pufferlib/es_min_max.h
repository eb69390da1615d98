/* Envs use these two heavily, and on x86-64 compilers call libm for each. Same results, inline. */
#ifndef ES_MIN_MAX_H
#define ES_MIN_MAX_H

#if defined(__x86_64__)
extern inline __attribute__((gnu_inline)) float fminf(float x, float y) {
    return __builtin_expect(y != y, 0) ? x : x < y ? x : y;
}

extern inline __attribute__((gnu_inline)) float fmaxf(float x, float y) {
    return __builtin_expect(y != y, 0) ? x : x > y ? x : y;
}
#endif

#endif
