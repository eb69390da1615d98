/* The driver for envs written against envserver.h. */
#ifndef ES_LIBRARY_H
#define ES_LIBRARY_H

#include "driver.h"

typedef struct es_library {
    const es_definition *definition;
    es_spec spec; /* As setup left it. */
    es_value options[ES_MAX_OPTIONS];
    void *shared;
    es_mean log[ES_MAX_FIELDS];

    const es_rows *rows;
    es_env env; /* Aimed at whichever env a hook is about to get. */
    es_block block;
    double exact_reward[ES_BLOCK] __attribute__((aligned(64))); /* Zero between steps. */
    float spare_reward[ES_MAX_SEATS];
    char *old_state;  /* While check_state looks at a new one. Whoever made the library frees it. */
    int32_t *actions; /* With agents: one env's, widened. It is freed likewise. */
    char message[1024];
} es_library;

/* Zero the library and fill `definition` and `options` first. Returns NULL, or what is wrong. */
const char *es_library_setup(es_library *library);
es_driver es_library_driver(es_library *library);

#endif
