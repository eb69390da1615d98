/* The rules of episodes: autoreset, time limits, final observations and statistics. */
#ifndef ES_EPISODES_H
#define ES_EPISODES_H

#include "runner.h"

const char *es_step_run(es_runner *runner, es_run *run);
/* With `flagged`, resets the envs that the owner flagged. An env that was neither flagged nor ever
 * reset lost its episode in a crash, and is restarted. */
const char *es_reset_run(es_runner *runner, es_run *run, bool flagged);

/* ---- The same rules piece by piece, for whole_runs.c. ---- */

/* Tells the recorder what a group is about to do. */
void es_open_turn(es_runner *runner, es_group *group);
/* Takes in the runner's turn as the group's step, and reports the episodes that it ended. Those
 * lanes are then `over`, unless their env resets itself. */
const char *es_close_turn(es_runner *runner, es_run *run, es_group *group);
/* Starts the counts of a lane whose env has begun an episode, and shows its mask. */
const char *es_enter_lane(es_runner *runner, es_group *group, int lane, bool in_play);
/* Writes the rewards and flags that follow a reset of the lanes that were `asked` or `lost`. */
void es_show_reset(es_runner *runner, es_run *run, es_group *group, uint64_t asked, uint64_t lost);

#endif
