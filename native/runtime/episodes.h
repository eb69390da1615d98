/* The rules of episodes: autoreset, time limits, final observations and statistics. */
#ifndef ES_EPISODES_H
#define ES_EPISODES_H

#include "runner.h"

const char *es_step_run(es_runner *runner, es_run *run);
/* With `flagged`, resets the envs that the owner flagged. An env that was neither flagged nor ever
 * reset lost its episode in a crash, and is restarted. */
const char *es_reset_run(es_runner *runner, es_run *run, bool flagged);

#endif
