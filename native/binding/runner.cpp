// A worker's side of a segment. Drivers and recorders arrive as capsules from other modules.
#include "gil.h"
#include "segment.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstring>

extern "C" {
#include "prefetch.h"
#include "runner.h"
}

namespace {

struct EnvFailed : std::runtime_error {
    using std::runtime_error::runtime_error;
};

void check(const char *error) {
    if (error)
        throw EnvFailed(error);
}

nb::bytes zeroed_bytes(size_t size) {
    auto made = nb::borrow<nb::bytes>(owned(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(size))));
    std::memset(PyBytes_AS_STRING(made.ptr()), 0, size);
    return made;
}

uint8_t *inside(const nb::bytes &bytes) {
    return reinterpret_cast<uint8_t *>(PyBytes_AS_STRING(bytes.ptr()));
}

// One of this worker's envs, and its place among those that a call names.
struct Env {
    size_t place;
    es_run &run;
    es_group *group;
    int lane;
};

// A call's rows, one for each env that it names, whichever worker has that.
struct Table {
    Table(nb::handle rows, size_t row_bytes) : view(rows), row_bytes(row_bytes) {}

    uint8_t *of(const Env &env) const {
        if ((env.place + 1) * row_bytes > view.size())
            throw EnvFailed("the call lacks a row for each env");
        return view.data() + env.place * row_bytes;
    }

    uint8_t *cleared(const Env &env) const {
        return static_cast<uint8_t *>(std::memset(of(env), 0, row_bytes));
    }

    // The owner's core has these lines, so ask for a later row's while this one is worked on.
    void fetch_ahead(const Env &env, bool for_writing) const {
        const size_t start = (env.place + ROWS_AHEAD) * row_bytes;
        const size_t stop = std::min(start + std::min(row_bytes, MOST_FETCHED), view.size());
        for (size_t at = start; at < stop; at += 64)
            for_writing ? prefetch_for_writing(view.data() + at)
                        : __builtin_prefetch(view.data() + at);
    }

    static constexpr size_t ROWS_AHEAD = 12, MOST_FETCHED = 512;
    const Buffer view;
    const size_t row_bytes;
};

// Methods take a call's `ids`: int64s as bytes, or None for every env of the segment.
class Runner {
public:
    Runner(nb::object memory, nb::object layout, int slot, nb::capsule driver, uint64_t entropy)
        : segment(memory, layout) {
        for (auto &buffer : segment.runs)
            for (auto &run : buffer)
                if (run.slot == slot) {
                    es_run &own = runs.emplace_back();
                    own.row = run.row, own.count = run.count, own.index = run.index;
                    own.progress = run.progress;
                }
        runner.rows = segment.rows;
        runner.driver = *static_cast<es_driver *>(driver.data());
        runner.slot = slot;
        runner.slots = segment.slots;
        runner.runs = runs.data();
        runner.run_count = int32_t(runs.size());
        runner.max_episode_steps = attribute<int64_t>(layout.attr("plan"), "max_episode_steps");
        check(es_runner_allocate(&runner, entropy));
    }

    void initialise() {
        for (es_run &run : runs)
            check(es_runner_initialise(&runner, &run));
    }

    int serve(int64_t duration_ns) {
        WithoutGil unlocked;
        int32_t why;
        check(es_runner_serve(&runner, duration_ns, &why));
        return why;
    }

    void execute(const std::string &op) {
        for (es_run &run : runs)
            check(es_runner_execute(&runner, op == "step" ? ES_STEP : ES_RESET, &run));
    }

    int64_t closed_envs() const {
        int64_t closed = 0;
        for (const es_run &run : runs)
            closed += run.closed;
        return closed;
    }

    // The runs that have yet to be given what was set on a dead worker's.
    std::vector<int> replacing() const {
        std::vector<int> found;
        for (size_t i = 0; i < runs.size(); i++)
            if (runs[i].replaces)
                found.push_back(int(i));
        return found;
    }

    // Makes a run's envs, and calls `work` with every other run hidden from it.
    void take_over(size_t number, nb::callable work) {
        es_run &run = runs.at(number);
        check(es_runner_initialise(&runner, &run));
        run.replaces = false;
        only = &run;
        work();
        only = nullptr;
    }

    void set_recorder(nb::handle recorder) {
        for (es_run &run : runs)
            for (int32_t i = 0; run.playing && i < run.group_count; i++)
                es_runner_cut(&runner, &run.groups[i], es_all_lanes(run.groups[i].count));
        flush();
        runner.recorder = nullptr;
        if (recorder.is_none())
            return;
        auto *given = static_cast<es_recorder *>(nb::cast<nb::capsule>(recorder).data());
        given->ticks = &runs[0].progress->ticks;
        runner.recorder = given;
    }

    // The place and the id of each of this worker's envs.
    std::vector<std::pair<size_t, int64_t>> own(nb::handle ids) {
        std::vector<std::pair<size_t, int64_t>> found;
        each(ids, [&](Env env) { found.emplace_back(env.place, env.group->index + env.lane); });
        return found;
    }

    // For a driver that is about to change these envs by some means of its own.
    void cut_envs(nb::handle ids) {
        each(ids, [&](Env env) { cut(env); });
        flush();
    }

    void get(nb::handle ids, nb::handle rows, size_t row_bytes, int32_t value) {
        const Table table(rows, row_bytes);
        require_hook(runner.driver.get);
        each(ids, [&](Env env) {
            require_reset(env.run.initialised);
            runner.driver.get(runner.driver.self, env.group, env.lane, value, table.cleared(env));
        });
    }

    void put(nb::handle ids, nb::handle rows, size_t row_bytes, int32_t value) {
        const Table table(rows, row_bytes);
        require_hook(runner.driver.put);
        change(ids, "The envs that did not refuse have the new value.", [&](Env env) {
            const char *error =
                runner.driver.put(runner.driver.self, env.group, env.lane, value, table.of(env));
            each_agent(env, [&](es_group *group, int lane) {
                if (!error && env.run.playing)
                    error = es_runner_refresh_mask(&runner, group, lane);
            });
            return error;
        });
    }

    void render(nb::handle ids, nb::handle rows, size_t row_bytes) {
        const Table table(rows, row_bytes);
        require_hook(runner.driver.render);
        each(ids, [&](Env env) {
            require_reset(env.run.playing);
            runner.driver.render(runner.driver.self, env.group, env.lane, table.cleared(env));
        });
    }

    // A row is an int64 length, then a float64 return for each seat.
    void last_episodes(nb::handle ids, nb::handle rows) {
        const size_t seats = size_t(runner.rows.seats);
        const Table table(rows, 8 + 8 * seats);
        each(ids, [&](Env env) {
            const size_t row = size_t(env.group->row + env.lane);
            std::memcpy(table.of(env), runner.rows.last_lengths + row, 8);
            std::memcpy(table.of(env) + 8, runner.rows.last_returns + row * seats, 8 * seats);
        });
    }

    nb::list save(nb::handle ids, bool statistics) {
        nb::list entries;
        require_hook(runner.driver.save);
        each(ids, [&](Env env) {
            require_reset(env.run.playing);
            nb::bytes entry =
                zeroed_bytes(es_runner_save(&runner, env.group, env.lane, statistics, nullptr));
            es_runner_save(&runner, env.group, env.lane, statistics, inside(entry));
            entries.append(entry);
        });
        return entries;
    }

    void load(nb::handle ids, const std::vector<nb::bytes> &entries, bool statistics) {
        load_each(ids, statistics, [&](Env env) {
            return std::pair(inside(entries.at(env.place)), entries[env.place].size());
        });
    }

    // For envs whose entries all have one size. A row is `tag`, then an entry, then zeros.
    void get_state(nb::handle ids, nb::handle rows, size_t row_bytes, uint64_t tag) {
        const Table table(rows, row_bytes);
        const size_t size = entry_bytes(row_bytes);
        each(ids, [&](Env env) {
            require_reset(env.run.playing);
            table.fetch_ahead(env, true);
            uint8_t *row = table.of(env);
            std::memset(row + row_bytes - sizeof tag, 0, sizeof tag);
            std::memcpy(row, &tag, sizeof tag);
            if (es_runner_save(&runner, env.group, env.lane, false, row + sizeof tag) != size)
                throw std::logic_error("a plain state changed its size");
        });
    }

    void set_state(nb::handle ids, nb::handle rows, size_t row_bytes) {
        const Table table(rows, row_bytes);
        const size_t size = entry_bytes(row_bytes);
        load_each(ids, false, [&](Env env) {
            table.fetch_ahead(env, false);
            if (!env.lane && env.group + 1 < env.run.groups + env.run.group_count)
                claim_lines(&runner.rows, &env.run, env.group + 1);
            return std::pair(table.of(env) + 8, size);
        });
    }

    Segment segment;
    es_runner runner{};
    std::vector<size_t> accepted; // The places of the envs that took the last put or load.

private:
    static void require_hook(bool has_hook) {
        if (!has_hook)
            throw EnvFailed("the env has no hook for that");
    }

    static void require_reset(bool alive) {
        if (!alive)
            throw EnvFailed("the env has not been reset since its worker started; step or reset "
                            "the pool first");
    }

    size_t entry_bytes(size_t row_bytes) {
        require_hook(runner.driver.save);
        const size_t size = es_runner_save(&runner, runs[0].groups, 0, false, nullptr);
        if (8 + size > row_bytes)
            throw std::logic_error("a state does not fit its row");
        return size;
    }

    template <typename Visit> void each(nb::handle ids, Visit visit) {
        auto reach = [&](size_t place, es_run &run, int64_t offset) {
            if (!only || only == &run)
                visit(Env{place, run, &run.groups[offset / ES_BLOCK], int(offset % ES_BLOCK)});
        };
        if (ids.is_none()) {
            for (es_run &run : runs)
                for (int64_t offset = 0; offset < run.count; offset++)
                    reach(size_t(run.row + offset), run, offset);
            return;
        }
        auto listed = nb::cast<nb::bytes>(ids);
        for (size_t place = 0; place < listed.size() / sizeof(int64_t); place++) {
            int64_t id;
            std::memcpy(&id, inside(listed) + place * sizeof id, sizeof id);
            auto run = std::partition_point(runs.begin(), runs.end(), [&](const es_run &each) {
                return each.index + each.count <= id;
            });
            if (run != runs.end() && run->index <= id)
                reach(place, *run, id - run->index);
        }
    }

    // What is done to one row of an env that has agents reaches all of its rows.
    template <typename Visit> void each_agent(const Env &env, Visit visit) {
        const int64_t agents = runner.rows.agents;
        const int64_t first = (env.group->row + env.lane - env.run.row) / agents * agents;
        for (int64_t at = first; at < first + agents; at++)
            visit(&env.run.groups[at / ES_BLOCK], int(at % ES_BLOCK));
    }

    void cut(const Env &env) {
        if (runner.recorder && env.run.playing)
            each_agent(env, [&](es_group *group, int lane) {
                es_runner_cut(&runner, group, uint64_t(1) << lane);
            });
    }

    // An env's refusal stops no other, so that the outcome is the same for any workers.
    template <typename Change> void change(nb::handle ids, const char *others, Change change) {
        std::string refusal;
        accepted.clear();
        each(ids, [&](Env env) {
            if (!env.run.initialised)
                check(es_runner_initialise(&runner, &env.run));
            cut(env);
            if (const char *error = change(env); !error)
                accepted.push_back(env.place);
            else if (refusal.empty())
                refusal = std::string(error) + ". " + others;
        });
        flush();
        check(refusal.empty() ? nullptr : refusal.c_str());
    }

    template <typename Entry> void load_each(nb::handle ids, bool statistics, Entry entry) {
        require_hook(runner.driver.load);
        if (!ids.is_none()) // Its neighbours have no state yet.
            each(ids, [&](Env env) { require_reset(env.run.playing); });
        change(ids, "Other envs may have been restored.", [&](Env env) {
            auto [bytes, size] = entry(env);
            const char *error =
                es_runner_load(&runner, env.group, env.lane, statistics, bytes, size);
            env.run.playing &= !error; // Its rows may be forged, so only a reset may follow.
            return error;
        });
        for (es_run &run : runs)
            run.playing |= ids.is_none();
    }

    void flush() {
        if (runner.recorder)
            check(runner.recorder->flush(runner.recorder->self));
    }

    std::vector<es_run> runs; // Ascending by id.
    const es_run *only = nullptr;
};

// In place, env i's seed becomes es_hash(es_hash(seed) + i). With no rows to an env, i is 0.
void hash_seeds(nb::handle seeds, size_t rows_per_env) {
    const Buffer view(seeds);
    auto *seed = reinterpret_cast<uint64_t *>(view.data());
    for (size_t row = 0; row < view.size() / sizeof *seed; row++)
        seed[row] = es_hash(es_hash(seed[row]) + (rows_per_env ? row / rows_per_env : 0));
}

} // namespace

NB_MODULE(runner, module) {
    nb::set_leak_warnings(false);
    // An env's text need not be UTF-8, and must reach the user whatever it is.
    static nb::handle failed =
        PyErr_NewException("envserver._native.runner.EnvFailed", nullptr, nullptr);
    module.attr("EnvFailed") = failed;
    nb::register_exception_translator([](const std::exception_ptr &thrown, void *) {
        try {
            std::rethrow_exception(thrown);
        } catch (const EnvFailed &error) {
            PyErr_Format(failed.ptr(), "%s", error.what());
        }
    });
    module.attr("IDLE") = int(ES_IDLE);
    module.attr("CALLED") = int(ES_CALLED);
    module.attr("LINE") = ES_LINE;
    module.attr("BLOCK") = ES_BLOCK;
    module.def("control_bytes", es_control_bytes);
    module.def("entry_bytes", es_entry_bytes);
    module.def("hash_seeds", hash_seeds);
    const auto ids = nb::arg().none();
    const auto other = nb::arg();
    nb::class_<Runner>(module, "Runner")
        .def(nb::init<nb::object, nb::object, int, nb::capsule, uint64_t>())
        .def("initialise", &Runner::initialise)
        .def("serve", &Runner::serve)
        .def("execute", &Runner::execute)
        .def("complete", [](Runner &r) { return es_runner_complete(&r.runner); })
        .def("tick", [](Runner &r) { es_runner_tick(&r.runner); })
        .def("replacing", &Runner::replacing)
        .def("take_over", &Runner::take_over)
        .def("set_recorder", &Runner::set_recorder, nb::arg().none())
        .def("own", &Runner::own, ids)
        .def("cut", &Runner::cut_envs, ids)
        .def("get", &Runner::get, ids, other, other, other)
        .def("put", &Runner::put, ids, other, other, other)
        .def("render", &Runner::render, ids, other, other)
        .def("last_episodes", &Runner::last_episodes, ids, other)
        .def("save", &Runner::save, ids, other)
        .def("load", &Runner::load, ids, other, other)
        .def("get_state", &Runner::get_state, ids, other, other, other)
        .def("set_state", &Runner::set_state, ids, other, other)
        .def(
            "close", [](Runner &r) { es_runner_free(&r.runner); }, nb::call_guard<WithoutGil>())
        .def_prop_ro("capsule", [](Runner &r) { return nb::capsule(&r.runner); })
        .def_prop_ro("has_close", [](Runner &r) { return r.runner.driver.close != nullptr; })
        .def_prop_ro("closed_envs", &Runner::closed_envs)
        .def_ro("accepted", &Runner::accepted)
        .def_prop_ro("answered", [](Runner &r) { return r.runner.answered; })
        .def_prop_ro("width", [](Runner &r) { return int(r.runner.width); })
        .def_prop_ro("counters", [](Runner &r) {
            const es_counters &counters = r.runner.counters;
            return std::tuple{counters.steps, counters.episodes, counters.returns};
        });
}
