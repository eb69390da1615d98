/* PufferLib 5.0's dicts. The host has read the env's .ini file, so nothing here parses one. */
#ifndef ES_INI_H
#define ES_INI_H

#include <ctype.h>
#include <errno.h>
#include <stdio.h>

#include "es_dict.h"

#define PUF_DICT_MAX_KEY 128

typedef es_item DictItem;
typedef es_dict Dict;

static inline DictItem *dict_find(Dict *dict, const char *key) { return es_find(dict, key); }
static inline DictItem *dict_item(Dict *dict, const char *key) { return es_place(dict, key); }
static inline char *dict_strdup(const char *text) { return es_allocated(strdup(text)); }

static inline double dict_get(Dict *dict, const char *key) {
    const DictItem *item = es_require(dict, key);
    if (!item->str || item->value == item->value)
        return item->value;
    char message[256]; /* The trainer gave a text, which PufferLib would take for 0. */
    snprintf(message, sizeof message, "option '%s' must be a number", key);
    es_host.failed(es_host.self, message);
    return 1;
}

static inline const char *dict_get_str(Dict *dict, const char *key) {
    const char *text = es_require(dict, key)->str;
    return text ? text : "";
}

static inline DictItem *dict_set(Dict *dict, const char *key, double value) {
    DictItem *item = es_place(dict, key);
    *item = (DictItem){.key = item->key, .value = value};
    return item;
}

static inline DictItem *dict_set_str(Dict *dict, const char *key, const char *text) {
    DictItem *item = dict_set(dict, key, 0);
    item->str = dict_strdup(text);
    return item;
}

/* Texts and lists are never changed or freed, so copies share them. */
static inline void dict_copy(Dict *to, Dict *from) {
    *to = (Dict){0};
    for (int i = 0; i < from->size; i++) {
        DictItem *item = es_place(to, from->items[i].key), copy = from->items[i];
        copy.key = item->key;
        *item = copy;
    }
}

static inline void dict_clear(Dict *dict) {
    if (dict == es_kwargs) /* The next env needs them too. */
        return;
    while (dict->size)
        free((char *)dict->items[--dict->size].key);
    free(dict->items);
    *dict = (Dict){0};
}

#endif
