/* The runner's life: memory, the envs' creation, and the loop over the command ring. */
#include "runner.h"

#include <stdlib.h>
#include <string.h>

#include "episodes.h"
#include "placement.h"
#include "width.h"

static size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

static void *zeroed(size_t bytes) {
    size_t size = whole_lines(bytes + 1);
    void *memory = aligned_alloc(64, size);
    return memory ? memset(memory, 0, size) : NULL;
}

/* As one piece of memory, which starts with `lengths`. */
static bool allocate_moves(es_moves *moves, size_t rows, size_t seats) {
    if (!(moves->lengths = zeroed(rows * (sizeof(int64_t) + seats * sizeof(float) + 4))))
        return false;
    moves->reward = (float *)(moves->lengths + rows);
    moves->terminated = (uint8_t *)(moves->reward + rows * seats);
    moves->truncated = moves->terminated + rows;
    moves->idle = moves->truncated + rows;
    moves->reset = moves->idle + rows;
    return true;
}

static bool allocate_run(es_runner *runner, es_run *run, int32_t first_number, uint64_t entropy) {
    size_t groups = (size_t)(run->count + ES_BLOCK - 1) / ES_BLOCK;
    size_t lanes = runner->driver.whole_blocks ? groups * ES_BLOCK : (size_t)run->count;
    size_t seats = (size_t)runner->rows.seats;
    run->groups = zeroed(groups * sizeof(es_group));
    run->state = zeroed(lanes * runner->driver.state_size);
    run->returns = zeroed((size_t)run->count * seats * sizeof(double));
    if (!run->groups || !run->state || !run->returns)
        return false;
    if (runner->driver.step_run && !allocate_moves(&run->moves, (size_t)run->count, seats))
        return false;
    run->group_count = (int32_t)groups;
    for (int32_t i = 0; i < run->group_count; i++) {
        es_group *group = &run->groups[i];
        int64_t first = (int64_t)i * ES_BLOCK;
        group->row = run->row + first;
        group->index = run->index + first;
        group->count = (int32_t)(run->count - first < ES_BLOCK ? run->count - first : ES_BLOCK);
        group->number = first_number + i;
        group->state = (char *)run->state + (size_t)first * runner->driver.state_size;
        group->returns = run->returns + (size_t)first * seats;
        for (int lane = 0; lane < group->count; lane++)
            es_seed_lane(group, lane, es_hash(entropy + (uint64_t)(group->index + lane)));
    }
    return true;
}

const char *es_runner_allocate(es_runner *runner, uint64_t entropy) {
    runner->width = es_pick_width();
    runner->done = runner->answered =
        es_bell_count(&runner->rows.control.slots[runner->slot].answered);
    runner->wide_actions = zeroed(ES_BLOCK * (size_t)runner->rows.action_size * sizeof(int32_t));
    bool allocated = runner->wide_actions;
    for (int32_t i = 0, groups = 0; allocated && i < runner->run_count; i++) {
        es_run *run = &runner->runs[i];
        runner->done += run->completed = es_bell_count(&run->progress->completed);
        allocated = allocate_run(runner, run, groups, entropy);
        groups += run->group_count;
    }
    for (int32_t i = 0; i < runner->run_count; i++)
        runner->runs[i].replaces = runner->done != 0;
    return allocated ? NULL : "there is not enough memory for the envs' state";
}

const char *es_runner_initialise(es_runner *runner, es_run *run) {
    const es_rows *rows = &runner->rows;
    if (run->initialised)
        return NULL;
    for (int leaf = 0; leaf < rows->leaves; leaf++)
        memset(rows->obs[leaf] + (size_t)run->row * rows->obs_bytes[leaf], 0,
               (size_t)run->count * rows->obs_bytes[leaf]);
    const char *error =
        runner->driver.init ? runner->driver.init(runner->driver.self, rows, run) : NULL;
    run->initialised = !error;
    return error;
}

void es_runner_free(es_runner *runner) {
    for (int32_t i = 0; i < runner->run_count; i++) {
        es_run *run = &runner->runs[i];
        if (run->initialised && runner->driver.close)
            runner->driver.close(runner->driver.self, run);
        free(run->groups);
        free(run->state);
        free(run->returns);
        free(run->moves.lengths);
    }
    free(runner->wide_actions);
    runner->wide_actions = NULL;
    runner->run_count = 0;
}

const char *es_runner_execute(es_runner *runner, es_op op, es_run *run) {
    const es_driver *driver = &runner->driver;
    /* A step of envs that were never reset means that their last worker died. */
    es_op actual = run->playing ? op : ES_RESET;
    const char *error = es_runner_initialise(runner, run);
    run->ended = 0;
    run->flagged = op == ES_RESET;
    if (!error && driver->begin)
        error = driver->begin(driver->self, run, actual);
    if (!error)
        error =
            actual == ES_STEP ? es_step_run(runner, run) : es_reset_run(runner, run, run->flagged);
    if (!error && driver->end)
        error = driver->end(driver->self, run);
    if (!error && runner->recorder)
        error = runner->recorder->flush(runner->recorder->self);
    return error;
}

static void report(es_runner *runner, es_run *run) {
    runner->done++;
    run->progress->ended = run->ended;
    es_report(&runner->rows.control, run->progress, ++run->completed);
}

bool es_runner_complete(es_runner *runner) {
    es_slot *slot = &runner->rows.control.slots[runner->slot];
    if (!es_bell_reached(&slot->requested, runner->done + 1))
        return false;
    es_command command = es_command_read(&runner->rows.control, runner->slot, runner->done + 1);
    if (command.op == ES_CALL) {
        runner->done++;
        es_bell_ring(&slot->answered, ++runner->answered);
    } else {
        report(runner, &runner->runs[command.run % (uint32_t)runner->run_count]);
    }
    return true;
}

void es_runner_tick(es_runner *runner) { es_hint_bump(&runner->runs[0].progress->ticks); }

void es_runner_place(es_runner *runner, int64_t now_ns) {
    if (runner->slots > 1 && now_ns - runner->placed_at >= ES_PLACEMENT_NS) {
        es_keep_apart(&runner->rows.control, runner->slot, runner->slots);
        runner->placed_at = now_ns;
    }
}

const char *es_runner_serve(es_runner *runner, int64_t duration_ns, int32_t *why) {
    es_control *control = &runner->rows.control;
    uint32_t *requested = &control->slots[runner->slot].requested;
    int64_t until = duration_ns ? es_now_ns() + duration_ns : INT64_MAX;
    *why = ES_IDLE;
    runner->waiter.across_network = es_hint_read(&control->news->remote);
    while (es_bell_wait(requested, runner->done + 1, duration_ns, &runner->waiter)) {
        es_command command = es_command_read(control, runner->slot, runner->done + 1);
        if (!command.op || command.run >= (uint32_t)runner->run_count)
            return "the command ring was overwritten; does the env write outside its rows?";
        es_run *run = &runner->runs[command.run];
        if (command.op == ES_CALL || run->replaces) {
            *why = command.op == ES_CALL ? ES_CALLED : (int32_t)command.run;
            break;
        }
        const char *error = es_runner_execute(runner, command.op, run);
        if (error)
            return error;
        report(runner, run);
        const int64_t now = es_now_ns();
        es_runner_place(runner, now);
        if (now >= until)
            break;
    }
    return NULL;
}
