#include "width.h"

#include <stdlib.h>
#include <string.h>

static es_width widest(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi") ||
        !__builtin_cpu_supports("bmi2"))
        return ES_BASELINE;
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? ES_AVX512 : ES_AVX2;
#else
    return ES_BASELINE;
#endif
}

es_width es_pick_width(void) {
    const char *cap = getenv("ENVSERVER_VECTOR_WIDTH");
    es_width width = widest();
    if (cap && !strcmp(cap, "baseline"))
        return ES_BASELINE;
    return cap && !strcmp(cap, "avx2") && width > ES_AVX2 ? ES_AVX2 : width;
}
