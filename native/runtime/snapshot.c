/* One env's entry in a snapshot: the runner's counts, its rows, then the driver's own bytes.
 * A change to this order needs a new version in snapshots.py. */
#include <string.h>

#include "masks.h"
#include "runner.h"

typedef struct counts {
    int64_t length;
    uint8_t over, terminated, truncated, padding[5];
} counts;

typedef struct piece {
    void *at;
    size_t size;
} piece;

#define MAX_PIECES (ES_MAX_LEAVES + 7)

static int list_pieces(const es_rows *rows, es_group *group, int lane, counts *counted,
                       piece *pieces) {
    int64_t row = group->row + lane;
    size_t per_seat = (size_t)rows->seats * sizeof(double);
    int n = 0;
    pieces[n++] = (piece){counted, sizeof *counted};
    pieces[n++] = (piece){&group->rng[lane], sizeof(es_rng)};
    pieces[n++] = (piece){group->returns + lane * rows->seats, per_seat};
    pieces[n++] = (piece){rows->last_returns + row * rows->seats, per_seat};
    pieces[n++] = (piece){rows->last_lengths + row, sizeof(int64_t)};
    if (rows->player)
        pieces[n++] = (piece){rows->player + row, sizeof(int32_t)};
    for (int leaf = 0; leaf < rows->leaves; leaf++)
        pieces[n++] =
            (piece){rows->obs[leaf] + (size_t)row * rows->obs_bytes[leaf], rows->obs_bytes[leaf]};
    return n;
}

size_t es_runner_save(es_runner *runner, es_group *group, int lane, uint8_t *out) {
    counts counted = {.length = group->clock - group->started[lane],
                      .over = group->over >> lane & 1,
                      .terminated = group->shown_terminated >> lane & 1,
                      .truncated = group->shown_truncated >> lane & 1};
    piece pieces[MAX_PIECES];
    size_t size = 0;
    for (int i = 0, n = list_pieces(&runner->rows, group, lane, &counted, pieces); i < n; i++) {
        if (out)
            memcpy(out + size, pieces[i].at, pieces[i].size);
        size += pieces[i].size;
    }
    return size + runner->driver.save(runner->driver.self, group, lane, out ? out + size : NULL);
}

static void set_lane(uint64_t *lanes, int lane, bool on) {
    *lanes = (*lanes & ~(UINT64_C(1) << lane)) | (uint64_t)on << lane;
}

const char *es_runner_load(es_runner *runner, es_group *group, int lane, const uint8_t *in,
                           size_t size) {
    counts counted = {0};
    piece pieces[MAX_PIECES];
    for (int i = 0, n = list_pieces(&runner->rows, group, lane, &counted, pieces); i < n; i++) {
        if (size < pieces[i].size)
            return "an env's entry is too short";
        memcpy(pieces[i].at, in, pieces[i].size);
        in += pieces[i].size;
        size -= pieces[i].size;
    }
    if (counted.length < 0 || counted.length > INT64_MAX / 4)
        return "an episode's length is impossible";
    group->started[lane] = group->clock - counted.length;
    group->deadline = 0;
    set_lane(&group->over, lane, counted.over);
    set_lane(&group->shown_terminated, lane, counted.terminated);
    set_lane(&group->shown_truncated, lane, counted.truncated);
    const char *error = runner->driver.load(runner->driver.self, group, lane, in, size);
    return error ? error : es_runner_refresh_mask(runner, group, lane);
}
