/* Keeps a pool's workers off each other's cores, without pinning them. */
#ifndef ES_PLACEMENT_H
#define ES_PLACEMENT_H

#include "control.h"

#define ES_PLACEMENT_NS 5000000 /* How often a busy worker looks. */

/* Says where this slot's worker runs, and moves it if an earlier slot's runs there too. */
void es_keep_apart(es_control *control, int32_t slot, int32_t slots);

#endif
