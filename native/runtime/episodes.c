#include "episodes.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "masks.h"
#include "prefetch.h"
#include "whole_runs.h"
#include "width.h"

static const char *blame(es_runner *runner, const es_group *group, int lane, const char *fault) {
    snprintf(runner->message, sizeof runner->message, "env %" PRId64 " %s", group->index + lane,
             fault);
    return runner->message;
}

/* ---- What a live env must offer: a player who exists and a legal action. ---- */

ES_INLINE void write_mask(es_runner *runner, es_group *group, int lane) {
    const es_rows *rows = &runner->rows;
    uint64_t *bits = es_mask_row(rows, group->row + lane);
    if (runner->driver.mask) {
        if (rows->mask_words == 1)
            bits[0] = 0;
        else
            memset(bits, 0, (size_t)rows->mask_words * sizeof *bits);
        runner->driver.mask(runner->driver.self, group, lane, bits);
    }
    es_mask_publish(rows, group->row + lane);
}

ES_INLINE const char *check_playable(es_runner *runner, const es_group *group, int lane) {
    const es_rows *rows = &runner->rows;
    if (rows->player && (uint32_t)rows->player[group->row + lane] >= (uint32_t)rows->seats)
        return blame(runner, group, lane, "set `player` to a seat that it does not have");
    if (rows->mask_bits && !es_mask_is_playable(rows, group->row + lane))
        return blame(runner, group, lane,
                     "has no legal action, though its episode goes on; end the episode or allow "
                     "a pass");
    return NULL;
}

/* An env that awaits its reset is still shown to the policy, which must be able to act on it. */
static void make_playable(const es_rows *rows, int64_t row) {
    if (rows->mask_bits && !es_mask_is_playable(rows, row))
        es_mask_allow_all(rows, row);
    if (rows->player && (uint32_t)rows->player[row] >= (uint32_t)rows->seats)
        rows->player[row] = 0;
}

const char *es_runner_refresh_mask(es_runner *runner, es_group *group, int lane) {
    if (runner->rows.mask_bits)
        write_mask(runner, group, lane);
    if (group->over >> lane & 1)
        make_playable(&runner->rows, group->row + lane);
    return check_playable(runner, group, lane);
}

/* ---- Beginnings and endings. ---- */

ES_INLINE void clear_counts(es_group *group, int lane, int seats) {
    group->started[lane] = group->clock;
    for (int seat = 0; seat < seats; seat++)
        group->returns[lane * seats + seat] = 0;
}

ES_INLINE const char *begin_episode(es_runner *runner, es_group *group, int lane, int seats,
                                    const uint64_t *seed) {
    const es_rows *rows = &runner->rows;
    if (seed)
        es_seed_lane(group, lane, *seed);
    group->fresh |= UINT64_C(1) << lane;
    if (rows->player)
        rows->player[group->row + lane] = 0;
    group->over &= ~(UINT64_C(1) << lane);
    if (__builtin_expect(rows->stepped != NULL, 0))
        rows->stepped[group->row + lane] = 0;
    const char *error = runner->driver.reset(runner->driver.self, group, lane, seed);
    if (__builtin_expect(group->going_on >> lane & 1, 0)) {
        group->going_on &= ~(UINT64_C(1) << lane);
        group->deadline = 0;
    } else {
        clear_counts(group, lane, seats);
    }
    if (error || !(rows->mask_bits || rows->player))
        return error;
    return es_runner_refresh_mask(runner, group, lane);
}

ES_INLINE void copy_row(void *to, size_t to_row, const void *from, size_t from_row, size_t bytes) {
    if (bytes == 16) /* Four floats, the commonest small observation: spare it the call. */
        memcpy((char *)to + to_row * 16, (const char *)from + from_row * 16, 16);
    else
        memcpy((char *)to + to_row * bytes, (const char *)from + from_row * bytes, bytes);
}

/* `basic`: it is known that the pool has one final column, and keeps no score. */
ES_INLINE void report_ending(es_runner *runner, es_run *run, es_group *group, int lane, int seats,
                             bool basic) {
    const es_rows *rows = &runner->rows;
    size_t row = (size_t)(group->row + lane), entry = (size_t)run->row + run->ended++;
    rows->ended_rows[entry] = (int32_t)row;
    rows->ended_terminated[entry] = group->shown_terminated >> lane & 1;
    rows->ended_lengths[entry] = group->clock - group->started[lane];
    for (size_t seat = 0; seat < (size_t)seats; seat++)
        rows->ended_returns[entry * (size_t)seats + seat] =
            group->returns[(size_t)(lane * seats) + seat];
    if (seats > 1) /* An env need not name a seat to move once its episode is over. */
        rows->ended_player[entry] =
            (uint32_t)rows->player[row] < (uint32_t)seats ? rows->player[row] : 0;
    if (!basic && rows->ended_game_over)
        rows->ended_game_over[entry] = !(group->going_on >> lane & 1);
    for (const es_final *final = rows->final; final < rows->final + (basic ? 1 : rows->finals);
         final++)
        copy_row(final->to, entry, final->from, row, final->bytes);
}

/* Truncates the episodes that have reached the time limit, and finds when the next one can. */
static void apply_time_limit(es_runner *runner, es_group *group, uint64_t live) {
    int64_t limit = runner->max_episode_steps, oldest = group->clock;
    ES_EACH_LANE (lane, limit ? live : 0) {
        if (group->clock - group->started[lane] >= limit) {
            runner->turn.truncated[lane] = 1;
            group->going_on &= ~(UINT64_C(1) << lane);
        } else if (group->started[lane] < oldest) {
            oldest = group->started[lane];
        }
    }
    group->deadline = limit ? oldest + limit : INT64_MAX;
}

/* ---- One step. A line that is left alone stays in the trainer's cache, so results that did not
 * change are not written again. ---- */

/* Makes each flag 0 or 1, and returns them as bits. */
ES_INLINE uint64_t pack_flags(uint8_t *flags) {
    uint64_t bits = 0;
    for (int lane = 0; lane < ES_BLOCK; lane++)
        flags[lane] = flags[lane] != 0;
#if defined(__x86_64__)
    for (int lane = 0; lane < ES_BLOCK; lane += 16) {
        __m128i sixteen = _mm_loadu_si128((const __m128i *)(flags + lane));
        bits |= (uint64_t)_mm_movemask_epi8(_mm_slli_epi64(sixteen, 7)) << lane;
    }
#else
    for (int byte = 0; byte < ES_BLOCK / 8; byte++) {
        uint64_t eight;
        memcpy(&eight, flags + 8 * byte, 8);
        bits |= (eight * UINT64_C(0x0102040810204080) >> 56) << 8 * byte;
    }
#endif
    return bits;
}

ES_INLINE void show_flags(uint8_t *column, uint64_t *shown, const uint8_t *flags, uint64_t bits,
                          int count) {
    if (bits != *shown)
        memcpy(column, flags, (size_t)count);
    *shown = bits;
}

ES_INLINE void show_rewards(float *restrict column, const float *restrict reward, int count) {
    uint32_t difference = 0;
    for (int i = 0; i < count; i++) {
        uint32_t old, new;
        memcpy(&old, column + i, 4);
        memcpy(&new, reward + i, 4);
        difference |= old ^ new;
    }
    if (difference)
        memcpy(column, reward, (size_t)count * sizeof *reward);
}

ES_INLINE void widen(int32_t *restrict wide, const uint8_t *restrict narrow, int count) {
    for (int i = 0; i < count; i++)
        wide[i] = narrow[i];
}

ES_INLINE void accrue(double *restrict returns, const float *restrict reward, int count) {
    for (int i = 0; i < count; i++)
        returns[i] += reward[i];
}

ES_INLINE const void *take_actions(es_runner *runner, const es_group *group, int count) {
    const es_rows *rows = &runner->rows;
    size_t first = (size_t)group->row * (size_t)rows->action_size;
    if (rows->action_dtype != ES_UINT8)
        return (const char *)rows->action + first * es_dtype_bytes(rows->action_dtype);
    for (int part = 0; part < rows->action_size; part++)
        widen(runner->wide_actions + part * count,
              (const uint8_t *)rows->action + first + part * count, count);
    return runner->wide_actions;
}

ES_INLINE void open_turn(es_runner *runner, es_group *group, int count, int seats) {
    const es_recorder *recorder = runner->recorder;
    es_turn *turn = &runner->turn;
    turn->idle = group->over;
    turn->action = take_actions(runner, group, count);
    memset(turn->reward, 0, (size_t)(count * seats) * sizeof(float));
    memset(turn->terminated, 0, ES_BLOCK);
    memset(turn->truncated, 0, ES_BLOCK);
    if (recorder)
        recorder->decided(recorder->self, &runner->rows, group, es_all_lanes(count) & ~turn->idle,
                          turn);
}

ES_INLINE const char *close_turn(es_runner *runner, es_group *group, int count, int seats) {
    const es_rows *rows = &runner->rows;
    const es_recorder *recorder = runner->recorder;
    es_turn *turn = &runner->turn;
    const uint64_t idle = group->over, live = es_all_lanes(count) & ~idle;
    const int64_t row = group->row;
    const char *error;

    ES_EACH_LANE (lane, idle) {
        turn->terminated[lane] = turn->truncated[lane] = 0;
        for (int seat = 0; seat < seats; seat++)
            turn->reward[(int)lane * seats + seat] = 0;
        if (rows->exact_reward)
            rows->exact_reward[row + (int)lane] = 0;
    }
    if (++group->clock >= group->deadline)
        apply_time_limit(runner, group, live);
    if (rows->stepped)
        memset(rows->stepped + row, 1, (size_t)count);
    if (rows->ended_game_over)
        ES_EACH_LANE (lane, live) {
            group->returns[lane] += turn->score[lane];
        }
    else if (rows->exact_reward)
        for (int lane = 0; lane < count; lane++)
            group->returns[lane] += rows->exact_reward[row + lane];
    else
        accrue(group->returns, turn->reward, count * seats);
    const uint64_t terminated = pack_flags(turn->terminated) & live;
    const uint64_t truncated = pack_flags(turn->truncated) & live, ended = terminated | truncated;
    show_rewards(rows->reward + row * seats, turn->reward, count * seats);
    show_flags(rows->terminated + row, &group->shown_terminated, turn->terminated, terminated,
               count);
    show_flags(rows->truncated + row, &group->shown_truncated, turn->truncated, truncated, count);

    ES_EACH_LANE (lane, rows->mask_bits || rows->player ? live : 0) {
        if (rows->mask_bits)
            write_mask(runner, group, (int)lane);
        if (!(ended >> lane & 1) && (error = check_playable(runner, group, (int)lane)))
            return error;
    }
    if (recorder)
        recorder->stepped(recorder->self, rows, group, live, turn);
    runner->counters.steps += (uint64_t)__builtin_popcountll(live);
    return NULL;
}

ES_INLINE const char *step_group(es_runner *runner, es_run *run, es_group *group, int count,
                                 int seats) {
    open_turn(runner, group, count, seats);
    const char *error = runner->driver.step(runner->driver.self, group, &runner->turn);
    if (error || (error = close_turn(runner, group, count, seats)))
        return error;
    const uint64_t ended = group->shown_terminated | group->shown_truncated;
    ES_EACH_LANE (lane, group->over) {
        if ((error = begin_episode(runner, group, (int)lane, seats, NULL)))
            return error;
    }
    ES_EACH_LANE (lane, run->count >= UNCACHED_ENVS ? ended : 0) {
        prefetch_for_writing(&group->rng[lane]);
        prefetch_for_writing(&group->started[lane]);
    }
    return NULL;
}

/* finish_group for the cheapest envs, whose endings are a large part of their time. */
ES_INLINE const char *finish_basic_group(es_runner *runner, es_run *run, es_group *group,
                                         uint64_t ended) {
    group->fresh |= ended;
    ES_EACH_LANE (lane, ended) {
        report_ending(runner, run, group, (int)lane, 1, true);
        clear_counts(group, (int)lane, 1);
        const char *error = runner->driver.reset(runner->driver.self, group, (int)lane, NULL);
        if (error)
            return error;
    }
    return NULL;
}

/* Reports the episodes that the group's step ended, and begins the next ones. */
ES_INLINE const char *finish_group(es_runner *runner, es_run *run, es_group *group, int seats) {
    const es_rows *rows = &runner->rows;
    const int64_t row = group->row;
    const uint64_t ended = group->shown_terminated | group->shown_truncated;
    /* Where the game goes on, the next step is a real one. */
    const uint64_t played_on = rows->autoreset == ES_DISABLED ? 0 : ended & group->going_on;
    const bool resets_now = rows->autoreset == ES_SAME_STEP && !runner->driver.step_run;
    const uint64_t due = resets_now && !runner->driver.resets_itself ? ended & ~played_on : 0;
    if (due && seats == 1 && rows->finals == 1 && !rows->mask_bits && !rows->stepped &&
        !rows->ended_game_over)
        return finish_basic_group(runner, run, group, ended);
    const char *error;
    ES_EACH_LANE (lane, ended) {
        report_ending(runner, run, group, (int)lane, seats, false);
        if (due >> lane & 1) {
            if ((error = begin_episode(runner, group, (int)lane, seats, NULL)))
                return error;
        } else if (runner->driver.resets_itself) {
            clear_counts(group, (int)lane, seats);
        } else if (played_on >> lane & 1) {
            group->going_on &= ~(UINT64_C(1) << lane);
        } else {
            group->over |= UINT64_C(1) << lane;
            make_playable(rows, row + (int)lane);
        }
    }
    group->fresh |= ended & ~group->over;
    return NULL;
}

ES_INLINE const char *step_groups(es_runner *runner, es_run *run) {
    /* A block's endings wait until the next has stepped, by when their lines have arrived. */
    const int32_t lag = runner->driver.whole_blocks, seats = runner->rows.seats;
    const char *error = NULL;
    for (int32_t i = 0; !error && i < run->group_count + lag; i++) {
        es_group *group = run->groups + i;
        if (i + 1 < run->group_count) {
            claim_lines(&runner->rows, run, group + 1);
            if (run->count >= UNCACHED_ENVS)
                fetch_state(runner, run, group + 1);
        }
        /* Constants let the compiler turn the common case into straight vector code. */
        if (i < run->group_count)
            error = group->count == ES_BLOCK && seats == 1
                        ? step_group(runner, run, group, ES_BLOCK, 1)
                        : step_group(runner, run, group, group->count, seats);
        if (!error && i >= lag)
            error = seats == 1 ? finish_group(runner, run, group - lag, 1)
                               : finish_group(runner, run, group - lag, seats);
    }
    return error;
}

ES_AT_EACH_WIDTH(const char *, step_at, step_groups, (es_runner * runner, es_run *run),
                 (runner, run))

void es_open_turn(es_runner *runner, es_group *group) {
    open_turn(runner, group, group->count, runner->rows.seats);
}

const char *es_close_turn(es_runner *runner, es_run *run, es_group *group) {
    const int seats = runner->rows.seats;
    const char *error = group->count == ES_BLOCK && seats == 1
                            ? close_turn(runner, group, ES_BLOCK, 1)
                            : close_turn(runner, group, group->count, seats);
    return error ? error : finish_group(runner, run, group, seats);
}

const char *es_enter_lane(es_runner *runner, es_group *group, int lane, bool in_play) {
    clear_counts(group, lane, runner->rows.seats);
    group->fresh |= UINT64_C(1) << lane;
    group->over = (group->over & ~(UINT64_C(1) << lane)) | (uint64_t)!in_play << lane;
    if (!in_play && runner->rows.mask_bits) /* Or it would show an earlier episode's. */
        es_mask_allow_all(&runner->rows, group->row + lane);
    return es_runner_refresh_mask(runner, group, lane);
}

/* Only once the whole run has stepped: an ending that a crash keeps from the trainer is lost. */
ES_INLINE void keep_latest(es_runner *runner, const es_run *run, size_t seats) {
    const es_rows *rows = &runner->rows;
    const bool is_long = run->count >= UNCACHED_ENVS, keeps_score = rows->ended_game_over;
    uint64_t episodes = 0;
    double returns = 0;
    for (size_t entry = (size_t)run->row, end = entry + run->ended; entry < end; entry++) {
        const size_t row = (size_t)rows->ended_rows[entry];
        if (is_long && entry + 16 < end) {
            prefetch_for_writing(rows->last_lengths + rows->ended_rows[entry + 16]);
            prefetch_for_writing(rows->last_returns + (size_t)rows->ended_rows[entry + 16] * seats);
        }
        if (keeps_score && (!rows->ended_game_over[entry] || isnan(rows->ended_returns[entry])))
            continue; /* The game goes on, or was abandoned. */
        episodes++;
        returns += rows->ended_returns[entry * seats];
        rows->last_lengths[row] = rows->ended_lengths[entry];
        for (size_t seat = 0; seat < seats; seat++)
            rows->last_returns[row * seats + seat] = rows->ended_returns[entry * seats + seat];
    }
    runner->counters.episodes += episodes;
    runner->counters.returns += returns;
}

const char *es_step_run(es_runner *runner, es_run *run) {
    if (run->shows_restart)
        memset(runner->rows.restarted + run->row, 0, (size_t)run->count);
    run->shows_restart = false;
    const char *error = runner->driver.step_run ? es_step_whole_run(runner, run)
                                                : step_at(runner->width, runner, run);
    if (error)
        return error;
    if (runner->rows.seats == 1)
        keep_latest(runner, run, 1);
    else
        keep_latest(runner, run, (size_t)runner->rows.seats);
    return NULL;
}

/* ---- Resets. ---- */

void es_runner_cut(es_runner *runner, es_group *group, uint64_t lanes) {
    if (runner->recorder && (lanes &= ~group->over))
        runner->recorder->cut(runner->recorder->self, &runner->rows, group, lanes);
}

static const char *reset_group(es_runner *runner, es_run *run, es_group *group, bool flagged) {
    const es_rows *rows = &runner->rows;
    const int64_t row = group->row;
    _Static_assert(ES_KEEP == 0, "pack_flags finds the envs that are to be reset");
    uint8_t flags[ES_BLOCK] = {0};
    if (flagged)
        memcpy(flags, rows->reset + row, (size_t)group->count);
    const uint64_t asked = pack_flags(flags);
    const uint64_t lost = run->playing ? 0 : es_all_lanes(group->count) & ~asked;
    es_runner_cut(runner, group, run->playing ? asked : 0);
    ES_EACH_LANE (lane, asked | lost) {
        bool seeded = asked >> lane & 1 && rows->reset[row + (int)lane] == ES_RESEED;
        const uint64_t *seed = seeded ? &rows->seed[row + (int)lane] : NULL;
        const char *error = rows->seats == 1
                                ? begin_episode(runner, group, (int)lane, 1, seed)
                                : begin_episode(runner, group, (int)lane, rows->seats, seed);
        if (error)
            return error;
    }
    es_show_reset(runner, run, group, asked, lost);
    return NULL;
}

static void show_lanes(uint8_t *column, uint64_t lanes, int count) {
    memset(column, 0, (size_t)count);
    ES_EACH_LANE (lane, lanes & es_all_lanes(count)) {
        column[lane] = 1;
    }
}

void es_show_reset(es_runner *runner, es_run *run, es_group *group, uint64_t asked, uint64_t lost) {
    const es_rows *rows = &runner->rows;
    const int64_t row = group->row;
    /* Flags stay up only on envs that still await their reset; no reward is shown twice. */
    group->shown_terminated &= group->over & ~asked;
    group->shown_truncated = (group->shown_truncated & group->over & ~asked) | lost;
    if (rows->autoreset != ES_SAME_STEP)
        group->over |= lost;
    show_lanes(rows->terminated + row, group->shown_terminated, group->count);
    show_lanes(rows->truncated + row, group->shown_truncated, group->count);
    if (rows->restarted)
        show_lanes(rows->restarted + row, lost, group->count);
    if (rows->exact_reward)
        memset(rows->exact_reward + row, 0, (size_t)group->count * sizeof(double));
    memset(rows->reward + row * rows->seats, 0,
           (size_t)(group->count * rows->seats) * sizeof(float));
    run->shows_restart |= lost && rows->restarted;
}

const char *es_reset_run(es_runner *runner, es_run *run, bool flagged) {
    const char *error = NULL;
    if (runner->driver.step_run)
        error = es_reset_whole_run(runner, run, flagged);
    else
        for (int32_t i = 0; !error && i < run->group_count; i++)
            error = reset_group(runner, run, &run->groups[i], flagged);
    run->playing = !error;
    return error;
}
