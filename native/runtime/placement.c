/* A trainer that polls looks as busy to the scheduler as a worker does. So with few cores it may
 * get one to itself while two workers share another, which halves their speed. */
#define _GNU_SOURCE
#include "placement.h"

#include <sched.h>

void es_keep_apart(es_control *control, int32_t slot, int32_t slots) {
    const int32_t here = sched_getcpu();
    es_hint_write(&control->slots[slot].core, here);
    bool crowded = false;
    for (int32_t earlier = 0; earlier < slot; earlier++)
        crowded |= es_hint_read(&control->slots[earlier].core) == here;
    cpu_set_t allowed, vacant;
    if (!crowded || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < slots)
        return;
    vacant = allowed;
    for (int32_t other = 0; other < slots; other++)
        CPU_CLR((size_t)es_hint_read(&control->slots[other].core), &vacant);
    if (!sched_setaffinity(0, sizeof vacant, &vacant))
        sched_setaffinity(0, sizeof allowed, &allowed);
    es_hint_write(&control->slots[slot].core, sched_getcpu());
}
