/* Dicts of numbers, as the env's side of every contract keeps and reads them. */
#ifndef ES_DICT_H
#define ES_DICT_H

#include <stdlib.h>
#include <string.h>

#include "es_pufferlib.h"

static es_puffer_host es_host;
static es_dict *es_kwargs; /* The dict whose use the host hears of. */
static es_dict es_output;  /* What my_log and my_get fill. */

static inline void *es_allocated(void *memory) {
    if (!memory)
        abort();
    return memory;
}

static inline es_item *es_find(es_dict *dict, const char *key) {
    if (dict == es_kwargs)
        es_host.asked(es_host.self, key);
    for (int i = 0; i < dict->size; i++)
        if (!strcmp(dict->items[i].key, key))
            return &dict->items[i];
    return NULL;
}

static inline es_item *es_require(es_dict *dict, const char *key) {
    static es_item stand_in;
    es_item *item = es_find(dict, key);
    if (item)
        return item;
    stand_in = (es_item){.key = key, .value = es_host.missing(es_host.self, key)};
    return &stand_in;
}

/* The key's item, added if it is new. */
static inline es_item *es_place(es_dict *dict, const char *key) {
    es_item *item = es_find(dict, key);
    if (item)
        return item;
    if (dict->size == dict->capacity) {
        dict->capacity = 2 * dict->capacity + 8;
        dict->items = es_allocated(realloc(dict->items, (size_t)dict->capacity * sizeof *item));
    }
    item = &dict->items[dict->size++];
    *item = (es_item){.key = strcpy(es_allocated(malloc(strlen(key) + 1)), key)};
    return item;
}

static inline es_dict *es_fresh_output(void) {
    while (es_output.size)
        free((char *)es_output.items[--es_output.size].key);
    return &es_output;
}

#endif
