/* Steps and resets for a driver that has step_run, by the rules in episodes.c.
 *
 * An env is rows.agents consecutive rows, which may span groups. Each row has episodes of its own,
 * from when its agent joins until it leaves. The env's episode ends when no agent is in play. */
#ifndef ES_WHOLE_RUNS_H
#define ES_WHOLE_RUNS_H

#include "runner.h"

const char *es_step_whole_run(es_runner *runner, es_run *run);
/* `flagged` is as for es_reset_run. */
const char *es_reset_whole_run(es_runner *runner, es_run *run, bool flagged);

#endif
