/* A trainer that polls looks as busy to the scheduler as a worker does. So with few cores it may
 * get one to itself while two workers share another, which halves their speed. */
#define _GNU_SOURCE
#include "placement.h"

#include <sched.h>

void es_keep_apart(es_control *control, int32_t slot, int32_t slots) {
    const int32_t here = sched_getcpu();
    es_slot_set_core(es_slot_at(control, slot), here);
    bool crowded = false;
    for (int32_t earlier = 0; earlier < slot; earlier++)
        crowded |= es_slot_core(es_slot_at(control, earlier)) == here;
    cpu_set_t allowed, vacant;
    if (!crowded || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < slots)
        return;
    vacant = allowed;
    for (int32_t other = 0; other < slots; other++)
        CPU_CLR((size_t)es_slot_core(es_slot_at(control, other)), &vacant);
    if (!sched_setaffinity(0, sizeof vacant, &vacant))
        sched_setaffinity(0, sizeof allowed, &allowed);
    es_slot_set_core(es_slot_at(control, slot), sched_getcpu());
}
