/* The vector width that this process runs at. */
#ifndef ES_WIDTH_H
#define ES_WIDTH_H

#include "envserver.h"

/* The widest that the CPU has, capped by $ENVSERVER_VECTOR_WIDTH (baseline, avx2 or avx512). */
es_width es_pick_width(void);

/* Defines name(width, ...), which runs the ES_INLINE `kernel` as compiled for that width.
 * `parameters` and `arguments` are lists in parentheses. */
#define ES_UNWRAP(...) __VA_ARGS__
#define ES_AT_EACH_WIDTH(result, name, kernel, parameters, arguments)                              \
    ES_TARGET_AVX512 static result name##_avx512 parameters { return kernel arguments; }           \
    ES_TARGET_AVX2 static result name##_avx2 parameters { return kernel arguments; }               \
    static result name(es_width width, ES_UNWRAP parameters) {                                     \
        return width == ES_AVX512 ? name##_avx512 arguments                                        \
               : width == ES_AVX2 ? name##_avx2 arguments                                          \
                                  : kernel arguments;                                              \
    }

#endif
