/* One env's entry in a snapshot: the runner's counts, its rows, then the driver's own bytes.
 * A change to this order needs a new version in snapshots.py. */
#include <string.h>

#include "masks.h"
#include "runner.h"

typedef struct counts {
    int64_t length;
    uint8_t over, terminated, truncated, going_on, padding[4];
} counts;

/* Copies one piece to the entry or from it, and returns the entry's size so far. */
ES_INLINE size_t move(void *piece, size_t size, uint8_t *out, const uint8_t *in, size_t at) {
    if (out)
        memcpy(out + at, piece, size);
    if (in)
        memcpy(piece, in + at, size);
    return at + size;
}

/* With neither `out` nor `in`, it only measures. */
ES_INLINE size_t move_pieces(const es_rows *rows, es_group *group, int lane, counts *counted,
                             bool statistics, uint8_t *out, const uint8_t *in) {
    const size_t row = (size_t)(group->row + lane), seats = (size_t)rows->seats;
    size_t at = move(counted, sizeof *counted, out, in, 0);
    at = move(&group->rng[lane], sizeof(es_rng), out, in, at);
    double *returns = group->returns + (size_t)lane * seats;
    /* A constant size spares the usual cases a call of memcpy. */
    at = seats == 1   ? move(returns, sizeof(double), out, in, at)
         : seats == 2 ? move(returns, 2 * sizeof(double), out, in, at)
                      : move(returns, seats * sizeof(double), out, in, at);
    if (statistics) {
        at = move(rows->last_returns + row * seats, seats * sizeof(double), out, in, at);
        at = move(rows->last_lengths + row, sizeof(int64_t), out, in, at);
    }
    if (rows->player)
        at = move(rows->player + row, sizeof(int32_t), out, in, at);
    for (int i = 0; i < rows->leaves; i++)
        at = move(rows->obs[i] + row * rows->obs_bytes[i], rows->obs_bytes[i], out, in, at);
    for (int i = 0; i < rows->infos; i++)
        at = move(rows->info[i] + row * rows->info_bytes[i], rows->info_bytes[i], out, in, at);
    return rows->stepped ? move(rows->stepped + row, 1, out, in, at) : at;
}

size_t es_entry_bytes(size_t state_and_rows, size_t seats) {
    return sizeof(counts) + sizeof(es_rng) + seats * sizeof(double) +
           (seats > 1 ? sizeof(int32_t) : 0) + state_and_rows;
}

size_t es_runner_save(es_runner *runner, es_group *group, int lane, bool statistics, uint8_t *out) {
    counts counted = {.length = group->clock - group->started[lane],
                      .over = group->over >> lane & 1,
                      .terminated = group->shown_terminated >> lane & 1,
                      .truncated = group->shown_truncated >> lane & 1,
                      .going_on = group->going_on >> lane & 1};
    size_t size = move_pieces(&runner->rows, group, lane, &counted, statistics, out, NULL);
    return size + runner->driver.save(runner->driver.self, group, lane, out ? out + size : NULL);
}

static void set_lane(uint64_t *lanes, int lane, bool on) {
    *lanes = (*lanes & ~(UINT64_C(1) << lane)) | (uint64_t)on << lane;
}

const char *es_runner_load(es_runner *runner, es_group *group, int lane, bool statistics,
                           const uint8_t *in, size_t size) {
    const es_rows *rows = &runner->rows;
    counts counted;
    const size_t own = move_pieces(rows, group, lane, &counted, statistics, NULL, NULL);
    if (size < own)
        return "an env's entry is too short";
    memcpy(&counted, in, sizeof counted);
    if (counted.length < 0 || counted.length > INT64_MAX / 4)
        return "an episode's length is impossible";
    counted.going_on = counted.going_on && counted.over && rows->ended_game_over;
    if (counted.going_on && rows->autoreset != ES_DISABLED) /* Here it would need no reset. */
        counted.over = counted.going_on = 0;
    const counts checked = counted;
    if (counted.over && rows->autoreset == ES_SAME_STEP)
        return "the state is of an env that awaits its reset, and none does under same-step "
               "autoreset; open this pool with the autoreset that the state came from";
    move_pieces(rows, group, lane, &counted, statistics, NULL, in);
    group->started[lane] = group->clock - counted.length;
    group->deadline = 0;
    set_lane(&group->fresh, lane, true);
    set_lane(&group->over, lane, checked.over);
    set_lane(&group->shown_terminated, lane, counted.terminated);
    set_lane(&group->shown_truncated, lane, counted.truncated);
    set_lane(&group->going_on, lane, checked.going_on);
    const char *error = runner->driver.load(runner->driver.self, group, lane, in + own, size - own);
    return error ? error : es_runner_refresh_mask(runner, group, lane);
}
