/* Checks a trainer's actions as it writes them into an idle buffer's rows. */
#ifndef ES_ACTIONS_H
#define ES_ACTIONS_H

#include "rows.h"

typedef enum es_verdict { ES_ACCEPTED, ES_BAD_VALUE, ES_MASKED, ES_FINISHED } es_verdict;

/* `actions` is count x action_size, in C order. On a refusal *culprit is an index into it. */
es_verdict es_write_actions(es_width width, const es_rows *rows, int64_t row, int64_t count,
                            const void *actions, es_dtype dtype, int64_t *culprit);

#endif
