// One worker's share of a rollout: its envs' rows -> a model -> actions -> the runner -> the table.
//
// worker/rollouts has checked every shape. A model's run is the only call into Python, and so the
// only place where Ctrl-C can land; `advance` then carries on with the envs that have yet to act.
#include "gil.h"
#include "segment.h"

#include <nanobind/stl/pair.h>

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>

extern "C" {
#include "actions.h"
#include "placement.h"
#include "runner.h"
#include "sampling.h"
}

namespace {

// A C-ordered array as rows of bytes, or nothing. Its first `axes` count the rows.
class Rows {
public:
    explicit Rows(nb::handle array, size_t axes = 1) {
        if (array.is_none())
            return;
        view = std::make_shared<Buffer>(array);
        data = view->data(), bytes = view->size();
        for (size_t axis = 0; axis < axes; axis++)
            bytes /= nb::cast<size_t>(array.attr("shape")[axis]);
    }

    explicit operator bool() const { return data; }

    template <typename T = uint8_t> T *at(int64_t row) const {
        return reinterpret_cast<T *>(data + size_t(row) * bytes);
    }

    void copy(int64_t row, const void *from, int64_t count) const {
        std::memcpy(at(row), from, size_t(count) * bytes);
    }

    size_t bytes = 0;

private:
    std::shared_ptr<Buffer> view;
    uint8_t *data = nullptr;
};

// A block of the table: a plane for each step, with a row for each of the pool's envs.
Rows planes(nb::handle block) { return Rows(block, 2); }

// See worker/rollouts/model.py.
struct Model {
    explicit Model(nb::handle model)
        : run(model.attr("run")), capacity(attribute<int64_t>(model, "capacity")),
          mask(model.attr("mask")), state(model.attr("state")), logits(model.attr("logits")),
          mean(model.attr("mean")), log_std(model.attr("log_std")), action(model.attr("action")),
          next_state(model.attr("next_state")) {
        for (nb::handle leaf : model.attr("obs"))
            obs.emplace_back(leaf);
        if (mean)
            action_dtype = ES_FLOAT32;
        if (action)
            action_dtype =
                dtype_named(attribute<std::string>(model.attr("action").attr("dtype"), "name"));
    }

    nb::object run;
    int64_t capacity;
    Rows mask, state, logits, mean, log_std, action, next_state;
    std::vector<Rows> obs, outputs; // The outputs are in the table's order.
    es_dtype action_dtype = ES_INT64;
};

// Consecutive envs of a group, which lie in a model's arrays from `place` on.
struct Span {
    size_t group;
    int lane, count;
    int64_t row, id, place;
};

// The envs of one run of a model.
//
// ONNX Runtime rounds a row's sum by how the row is aligned, and has other code for a lone row and
// for a vector's leftovers. So a model runs on a multiple of ROW_MULTIPLE rows, and an env's place
// equals its id modulo that. Its results then do not depend on which other envs its worker has.
class Batch {
public:
    static constexpr int ROW_MULTIPLE = 4;

    // Returns how many of the span's envs there was room for.
    int add(Span span, int64_t capacity) {
        span.place = span.id % ROW_MULTIPLE;
        for (int i = 0; i < std::min(span.count, ROW_MULTIPLE); i++)
            span.place = std::max(span.place, vacant[(span.id + i) % ROW_MULTIPLE] - i);
        span.count = int(std::clamp<int64_t>(capacity - span.place, 0, span.count));
        for (int i = std::max(span.count - ROW_MULTIPLE, 0); i < span.count; i++)
            vacant[(span.id + i) % ROW_MULTIPLE] = span.place + i + ROW_MULTIPLE;
        if (span.count)
            spans.push_back(span);
        return span.count;
    }

    int64_t rows() const {
        return *std::max_element(vacant, vacant + ROW_MULTIPLE) / ROW_MULTIPLE * ROW_MULTIPLE;
    }

    void clear() {
        spans.clear();
        std::iota(vacant, vacant + ROW_MULTIPLE, 0);
    }

    std::vector<Span> spans;

private:
    int64_t vacant[ROW_MULTIPLE]; // The next place for each remainder.
};

using Arrays = std::vector<nb::handle>;

class Loop {
public:
    Loop(nb::capsule capsule, nb::handle layout, int64_t steps, nb::dict table,
         const std::vector<std::pair<nb::handle, nb::handle>> &result_pairs,
         const Arrays &final_columns, const std::vector<std::pair<nb::str, nb::handle>> &named,
         nb::handle state_rows, const Arrays &loaded, const std::vector<size_t> &seats)
        : runner(*static_cast<es_runner *>(capsule.data())), rows(runner.rows), steps(steps),
          envs(attribute<int64_t>(layout, "num_envs")),
          agents(attribute<uint64_t>(layout.attr("plan").attr("spec"), "row_multiple")),
          actions(planes(table["action"])), log_probs(planes(table["log_prob"])),
          valid(planes(table.attr("get")("valid"))),
          restarted(planes(table.attr("get")("restarted"))),
          kept_states(planes(table.attr("get")("state"))), states(state_rows), model_of(seats) {
        for (auto [column, block] : result_pairs)
            results.emplace_back(Rows(column), planes(block));
        for (nb::handle column : final_columns)
            finals.emplace_back(column);
        for (auto &[name, block] : named)
            outputs.push_back(planes(block));
        for (int32_t i = 0; i < runner.run_count; i++)
            for (int32_t j = 0; j < runner.runs[i].group_count; j++)
                groups.push_back(&runner.runs[i].groups[j]);
        waiting.resize(groups.size());
        for (nb::handle each : loaded) {
            Model &model = models.emplace_back(each);
            for (auto &[name, block] : named)
                model.outputs.emplace_back(each.attr("recorded").attr("get")(name));
            make_room(model);
        }
    }

    // The records of the endings once every step is taken; None if `duration_ns` ran out first.
    nb::object advance(int64_t duration_ns) {
        const int64_t until = es_now_ns() + duration_ns;
        if (step < 0)
            begin();
        while (step < steps) {
            for (size_t model = 0; model < models.size(); model++)
                act(model);
            step_envs();
            const int64_t now = es_now_ns();
            es_runner_place(&runner, now);
            if (step == steps)
                end();
            else if (now >= until)
                return nb::none();
        }
        return nb::bytes(endings.data(), endings.size());
    }

private:
    void make_room(const Model &model) {
        const size_t parts = size_t(rows.action_size);
        if (model.mean)
            floats.resize(ES_BLOCK * parts);
        if (!model.logits)
            return;
        choices = int32_t(model.logits.bytes / sizeof(float));
        integers.resize(ES_BLOCK * parts), nvec.resize(parts);
        for (size_t part = 0; part < parts; part++)
            nvec[part] = rows.action_high[part] - rows.action_low[part] + 1;
        scratch.resize(size_t(choices) * ES_DRAW_LANES);
        const size_t words = size_t(choices + 63) / 64;
        all_legal.assign(ES_BLOCK * words, UINT64_MAX);
        for (size_t last = words - 1; last < all_legal.size(); last += words)
            all_legal[last] >>= -choices & 63;
    }

    // ---- The envs. ----

    // Workers that were woken together may have been put on one core, where the second would wait
    // for all of a short rollout. The yield lets it see that, and move.
    void spread_out() {
        es_keep_apart(&runner.rows.control, runner.slot, runner.slots);
        sched_yield();
        es_keep_apart(&runner.rows.control, runner.slot, runner.slots);
    }

    void begin() {
        if (runner.slots > 1)
            spread_out();
        for (es_run *run = runner.runs; run < runner.runs + runner.run_count; run++) {
            if (restarted)
                std::memset(restarted.at(run->row), !run->playing, size_t(run->count));
            if (!run->playing) // Its last worker died, so this restarts its envs.
                execute(run);
        }
        step = 0;
        record();
        keep_states(0);
    }

    void end() {
        keep_states(1);
        for (int32_t i = 0; i < runner.run_count; i++)
            runner.runs[i].progress->rolled += uint32_t(steps);
    }

    void execute(es_run *run) {
        const char *error;
        {
            WithoutGil unlocked;
            error = es_runner_execute(&runner, ES_STEP, run);
        }
        es_runner_tick(&runner);
        if (!error)
            return;
        nb::object failed = nb::module_::import_("envserver._native.runner").attr("EnvFailed");
        PyErr_Format(failed.ptr(), "%s", error);
        throw nb::python_error();
    }

    void step_envs() {
        for (es_run *run = runner.runs; run < runner.runs + runner.run_count; run++) {
            actions.copy(step * envs + run->row,
                         static_cast<uint8_t *>(rows.action) + size_t(run->row) * actions.bytes,
                         run->count);
            execute(run);
            for (int64_t entry = run->row; entry < run->row + run->ended; entry++) {
                const int64_t head[] = {step, rows.ended_rows[entry] - run->row + run->index};
                endings.append(reinterpret_cast<const char *>(head), sizeof head);
                for (const Rows &column : finals)
                    endings.append(column.at<char>(entry), column.bytes);
            }
        }
        step++;
        record();
    }

    // Keeps the envs' rows as they now stand, and readies every env to act.
    void record() {
        for (es_run *run = runner.runs; run < runner.runs + runner.run_count; run++)
            for (auto &[column, block] : results)
                block.copy(step * envs + run->row, column.at(run->row), run->count);
        for (size_t i = 0; i < groups.size(); i++) {
            es_group &group = *groups[i];
            waiting[i] = es_all_lanes(group.count);
            ES_EACH_LANE (lane, states ? group.fresh : 0)
                std::memset(states.at(group.row + int64_t(lane)), 0, states.bytes);
            group.fresh = 0;
            for (int lane = 0; valid && step < steps && lane < group.count; lane++)
                *valid.at(step * envs + group.row + lane) = !(group.over >> lane & 1);
        }
    }

    void keep_states(int64_t plane) {
        for (es_run *run = runner.runs; states && run < runner.runs + runner.run_count; run++)
            kept_states.copy(plane * envs + run->row, states.at(run->row), run->count);
    }

    // ---- The models. ----

    // Writes the actions of the envs in which it is this model's turn.
    void act(size_t number) {
        const Model &model = models[number];
        batch.clear();
        for (size_t i = 0; i < groups.size(); i++) {
            uint64_t lanes = waiting[i];
            ES_EACH_LANE (lane, models.size() > 1 ? lanes : 0)
                if (model_of[seat_in(groups[i]->row + int64_t(lane))] != number)
                    lanes ^= uint64_t(1) << lane;
            while (lanes) {
                const int lane = __builtin_ctzll(lanes);
                const uint64_t gaps = ~(lanes >> lane);
                const Span span{i,
                                lane,
                                gaps ? __builtin_ctzll(gaps) : ES_BLOCK,
                                groups[i]->row + lane,
                                groups[i]->index + lane,
                                0};
                if (const int taken = batch.add(span, model.capacity))
                    lanes &= ~(es_all_lanes(taken) << lane);
                else
                    decide(model);
            }
        }
        if (!batch.spans.empty())
            decide(model);
    }

    void decide(const Model &model) {
        for (const Span &span : batch.spans)
            gather(model, span);
        model.run(batch.rows());
        es_runner_tick(&runner);
        for (const Span &span : batch.spans) {
            choose(model, span);
            scatter(model, span);
        }
        batch.clear();
    }

    void gather(const Model &model, const Span &span) {
        for (int32_t leaf = 0; leaf < rows.leaves; leaf++)
            if (const Rows &obs = model.obs[size_t(leaf)])
                obs.copy(span.place, rows.obs[leaf] + size_t(span.row) * obs.bytes, span.count);
        for (int i = 0; model.state && i < span.count; i++)
            model.state.copy(span.place + i, state_of(model, span.row + i), 1);
        for (int i = 0; model.mask && i < span.count; i++)
            for (int32_t choice = 0; choice < rows.mask_size; choice++)
                model.mask.at(span.place + i)[choice] =
                    es_allows(rows.mask_bits + (span.row + i) * rows.mask_words, choice);
    }

    // Writes the span's actions into the segment, and their log-probabilities into the table.
    void choose(const Model &model, const Span &span) {
        uint64_t seeds[ES_BLOCK];
        for (int i = 0; i < span.count; i++) {
            // The agents of one env share its seed, and must not share its draws.
            const uint64_t agent = agents > 1 ? uint64_t(span.id + i) % agents : 0;
            seeds[i] = es_hash(groups[span.group]->draws[span.lane + i] + (agent << 48));
        }
        float *log_prob = log_probs.at<float>(step * envs + span.row);
        std::fill_n(log_prob, span.count, 0.f);
        const void *chosen = model.logits ? draw_choices(model, span, seeds, log_prob)
                             : model.mean ? draw_normals(model, span, seeds, log_prob)
                                          : model.action.at(span.place);
        int64_t culprit;
        if (es_verdict verdict = es_write_actions(runner.width, &rows, span.row, span.count, chosen,
                                                  model.action_dtype, &culprit))
            blame(span.id + culprit / rows.action_size,
                  verdict == ES_MASKED ? "an action that its mask does not allow"
                  : rows.action_low    ? "an action that is not a whole number within its range"
                                       : "an action that is not finite");
    }

    const void *draw_choices(const Model &model, const Span &span, const uint64_t *seeds,
                             float *log_prob) {
        es_draw draw{};
        draw.rows = span.count, draw.size = choices, draw.parts = rows.action_size;
        draw.bits = rows.mask_bits ? rows.mask_bits + span.row * rows.mask_words : all_legal.data();
        draw.nvec = nvec.data(), draw.logits = model.logits.at<float>(span.place);
        draw.seeds = seeds, draw.scratch = scratch.data();
        draw.actions = integers.data(), draw.log_probs = log_prob;
        int64_t culprit;
        if (es_draw_fault fault = es_sample_legal(runner.width, &draw, &culprit))
            blame(span.id + culprit, fault == ES_NAN_LOGIT ? "a NaN among its logits"
                                     : fault == ES_INFINITE_LOGIT
                                         ? "a logit of +inf"
                                         : "a logit of -inf to every legal action");
        for (int32_t part = 0; part < rows.action_size; part++)
            for (int64_t i = 0; rows.action_low[part] && i < span.count; i++)
                draw.actions[i * rows.action_size + part] += rows.action_low[part];
        return draw.actions;
    }

    const void *draw_normals(const Model &model, const Span &span, const uint64_t *seeds,
                             float *log_prob) {
        for (int64_t i = 0; i < span.count; i++)
            if (!es_sample_normal(seeds[i], rows.action_size, model.mean.at<float>(span.place + i),
                                  model.log_std.at<float>(span.place + i),
                                  floats.data() + i * rows.action_size, log_prob + i))
                blame(span.id + i, "a mean or log_std that is NaN, infinite or out of range");
        return floats.data();
    }

    void scatter(const Model &model, const Span &span) {
        const int64_t at = step * envs + span.row;
        for (size_t i = 0; i < outputs.size(); i++)
            if (model.outputs[i])
                outputs[i].copy(at, model.outputs[i].at(span.place), span.count);
            else
                std::memset(outputs[i].at(at), 0, size_t(span.count) * outputs[i].bytes);
        for (int i = 0; model.state && i < span.count; i++)
            std::memcpy(state_of(model, span.row + i), model.next_state.at(span.place + i),
                        model.state.bytes);
        for (int i = 0; i < span.count; i++)
            groups[span.group]->draws[span.lane + i]++;
        waiting[span.group] &= ~(es_all_lanes(span.count) << span.lane);
    }

    size_t seat_in(int64_t row) const { return rows.player ? size_t(rows.player[row]) : 0; }

    // Each seat remembers only what it has seen itself.
    uint8_t *state_of(const Model &model, int64_t row) const {
        return states.at(row) + seat_in(row) * model.state.bytes;
    }

    [[noreturn]] void blame(int64_t env, const std::string &fault) const {
        throw std::invalid_argument("at step " + std::to_string(step) + " it gave env " +
                                    std::to_string(env) + " " + fault + ".");
    }

    es_runner &runner;
    const es_rows &rows;
    const int64_t steps, envs;
    const uint64_t agents;
    int64_t step = -1; // The one being taken.

    const Rows actions, log_probs, valid, restarted, kept_states, states;
    std::vector<std::pair<Rows, Rows>> results; // A column of the segment, and its block.
    std::vector<Rows> finals, outputs;
    std::string endings;

    std::vector<Model> models;
    const std::vector<size_t> model_of; // By seat.
    std::vector<es_group *> groups;
    std::vector<uint64_t> waiting; // Each group's lanes that have yet to act in this step.

    Batch batch;

    // For one span's draws.
    int32_t choices = 0;
    std::vector<int32_t> nvec;
    std::vector<uint64_t> all_legal; // For a pool without masks.
    std::vector<int64_t> integers;
    std::vector<float> floats;
    std::vector<double> scratch;
};

// For another thread, while the worker's own loads libraries and holds the GIL.
void tick_until(nb::capsule runner, nb::handle flag, double seconds) {
    const Buffer view(flag);
    const auto *done = reinterpret_cast<const int32_t *>(view.data());
    const int64_t until = es_now_ns() + int64_t(seconds * 1e9);
    WithoutGil unlocked;
    while (!es_hint_read(done) && es_now_ns() < until) {
        es_runner_tick(static_cast<es_runner *>(runner.data()));
        usleep(10'000);
    }
}

} // namespace

NB_MODULE(rollout, module) {
    nb::set_leak_warnings(false);
    module.attr("ROW_MULTIPLE") = Batch::ROW_MULTIPLE;
    module.def("tick_until", tick_until);
    const auto given = nb::arg();
    nb::class_<Loop>(module, "Loop")
        .def(nb::init<nb::capsule, nb::handle, int64_t, nb::dict,
                      const std::vector<std::pair<nb::handle, nb::handle>> &, const Arrays &,
                      const std::vector<std::pair<nb::str, nb::handle>> &, nb::handle,
                      const Arrays &, const std::vector<size_t> &>(),
             given, given, given, given, given, given, given, nb::arg().none(), given, given)
        .def("advance", &Loop::advance);
}
