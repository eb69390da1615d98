// A worker's side of a segment. Drivers and recorders arrive as capsules from other modules.
#include "segment.h"

#include <nanobind/stl/tuple.h>

#include <cstring>

extern "C" {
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
    auto made = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(size)));
    if (!made)
        throw nb::python_error();
    std::memset(PyBytes_AS_STRING(made.ptr()), 0, size);
    return made;
}

uint8_t *inside(const nb::bytes &bytes) {
    return reinterpret_cast<uint8_t *>(PyBytes_AS_STRING(bytes.ptr()));
}

class Runner {
public:
    Runner(nb::object memory, nb::object layout, int slot, nb::capsule driver, uint64_t entropy)
        : segment(memory, layout) {
        runner.rows = segment.rows;
        runner.driver = *static_cast<es_driver *>(driver.data());
        runner.slot = slot;
        runner.slots = int32_t(segment.runs[0].size());
        runner.buffers = int32_t(segment.runs.size());
        runner.max_episode_steps = attribute<int64_t>(layout.attr("plan"), "max_episode_steps");
        for (size_t buffer = 0; buffer < segment.runs.size(); buffer++) {
            const Segment::Run &run = segment.runs[buffer].at(size_t(slot));
            runner.runs[buffer].row = run.row;
            runner.runs[buffer].count = run.count;
            runner.runs[buffer].index = run.index;
        }
        check(es_runner_allocate(&runner, entropy));
    }

    uint64_t serve(int64_t duration_ns) {
        nb::gil_scoped_release unlocked;
        uint64_t order = 0;
        check(es_runner_serve(&runner, duration_ns, &order));
        return order;
    }

    void execute(const std::string &op, int buffer) {
        if (buffer < 0 || buffer >= runner.buffers)
            throw std::out_of_range("no such buffer");
        check(es_runner_execute(&runner, op == "step" ? ES_STEP : ES_RESET, buffer));
    }

    void skip_queued() {
        runner.ticket = es_bell_ticket(&runner.rows.control->requested) - 1;
        es_runner_complete(&runner);
    }

    void set_recorder(nb::handle recorder) {
        for (es_run &run : runner.runs)
            for (int32_t i = 0; run.playing && i < run.group_count; i++)
                es_runner_cut(&runner, &run.groups[i], es_all_lanes(run.groups[i].count));
        flush();
        runner.recorder = recorder.is_none()
                              ? nullptr
                              : static_cast<es_recorder *>(nb::cast<nb::capsule>(recorder).data());
    }

    nb::bytes get(nb::bytes ids, int32_t value, size_t size) {
        nb::bytes out = zeroed_bytes(count(ids) * size);
        each(ids, runner.driver.get, [&](size_t i, es_run &, es_group *group, int lane) {
            runner.driver.get(runner.driver.self, group, lane, value, inside(out) + i * size);
        });
        return out;
    }

    // An env's refusal stops no other, so that the outcome is the same for any workers.
    void put(nb::bytes ids, int32_t value, nb::bytes data) {
        check(es_runner_initialise(&runner)); // The pool is idle, so nobody awaits these rows.
        std::string refusal;
        each(ids, runner.driver.put, [&](size_t i, es_run &run, es_group *group, int lane) {
            es_runner_cut(&runner, group, uint64_t(run.playing) << lane);
            const char *error = runner.driver.put(runner.driver.self, group, lane, value,
                                                  inside(data) + i * (data.size() / count(ids)));
            if (!error && run.playing)
                error = es_runner_refresh_mask(&runner, group, lane);
            if (error && refusal.empty())
                refusal = std::string(error) + ". The envs that did not refuse have the new value.";
        });
        flush();
        check(refusal.empty() ? nullptr : refusal.c_str());
    }

    // For a driver that is about to change this env by some means of its own.
    void cut(int64_t id) {
        es_run &run = run_of(id);
        const int64_t offset = id - run.index;
        es_runner_cut(&runner, &run.groups[offset / ES_BLOCK],
                      uint64_t(run.playing) << offset % ES_BLOCK);
        flush();
    }

    nb::bytes render(nb::bytes ids, size_t size) {
        nb::bytes out = zeroed_bytes(count(ids) * size);
        each(ids, runner.driver.render, [&](size_t i, es_run &run, es_group *group, int lane) {
            require(run.playing);
            runner.driver.render(runner.driver.self, group, lane, inside(out) + i * size);
        });
        return out;
    }

    nb::list save(nb::bytes ids) {
        nb::list entries;
        each(ids, runner.driver.save, [&](size_t, es_run &run, es_group *group, int lane) {
            require(run.playing);
            nb::bytes entry = zeroed_bytes(es_runner_save(&runner, group, lane, nullptr));
            es_runner_save(&runner, group, lane, inside(entry));
            entries.append(entry);
        });
        return entries;
    }

    // `ids` must be all of this worker's.
    void load(nb::bytes ids, std::vector<nb::bytes> entries) {
        check(es_runner_initialise(&runner));
        each(ids, runner.driver.load, [&](size_t i, es_run &run, es_group *group, int lane) {
            es_runner_cut(&runner, group, uint64_t(run.playing) << lane);
            check(es_runner_load(&runner, group, lane, inside(entries.at(i)), entries[i].size()));
        });
        for (es_run &run : runner.runs)
            run.playing = true;
        flush();
    }

    // Per env: an int64 length, then a float64 return for each seat.
    nb::bytes last_episodes(nb::bytes ids) {
        size_t seats = size_t(runner.rows.seats), size = 8 + 8 * seats;
        nb::bytes out = zeroed_bytes(count(ids) * size);
        for (size_t i = 0; i < count(ids); i++) {
            const es_run &run = run_of(id_at(ids, i));
            int64_t row = run.row + id_at(ids, i) - run.index;
            std::memcpy(inside(out) + i * size, runner.rows.last_lengths + row, 8);
            std::memcpy(inside(out) + i * size + 8, runner.rows.last_returns + size_t(row) * seats,
                        8 * seats);
        }
        return out;
    }

    Segment segment;
    es_runner runner{};

private:
    static size_t count(const nb::bytes &ids) { return ids.size() / sizeof(int64_t); }

    static int64_t id_at(const nb::bytes &ids, size_t i) {
        int64_t id;
        std::memcpy(&id, inside(ids) + i * sizeof id, sizeof id);
        return id;
    }

    static void require(bool alive) {
        if (!alive)
            throw EnvFailed("the env has not been reset since its worker started; step or reset "
                            "the pool first");
    }

    es_run &run_of(int64_t id) {
        for (es_run &run : runner.runs)
            if (id >= run.index && id < run.index + run.count)
                return run;
        throw std::out_of_range("the env is another worker's");
    }

    template <typename Visit> void each(const nb::bytes &ids, bool has_hook, Visit visit) {
        if (!has_hook)
            throw EnvFailed("the env has no hook for that");
        for (size_t i = 0; i < count(ids); i++) {
            es_run &run = run_of(id_at(ids, i));
            int64_t offset = id_at(ids, i) - run.index;
            require(run.initialised);
            visit(i, run, &run.groups[offset / ES_BLOCK], int(offset % ES_BLOCK));
        }
    }

    void flush() {
        if (runner.recorder)
            check(runner.recorder->flush(runner.recorder->self));
    }
};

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
    nb::class_<Runner>(module, "Runner")
        .def(nb::init<nb::object, nb::object, int, nb::capsule, uint64_t>())
        .def("initialise", [](Runner &r) { check(es_runner_initialise(&r.runner)); })
        .def("serve", &Runner::serve)
        .def("execute", &Runner::execute)
        .def("complete", [](Runner &r) { es_runner_complete(&r.runner); })
        .def("skip_queued", &Runner::skip_queued)
        .def("set_recorder", &Runner::set_recorder, nb::arg().none())
        .def("get", &Runner::get)
        .def("put", &Runner::put)
        .def("cut", &Runner::cut)
        .def("render", &Runner::render)
        .def("save", &Runner::save)
        .def("load", &Runner::load)
        .def("last_episodes", &Runner::last_episodes)
        .def(
            "close", [](Runner &r) { es_runner_free(&r.runner); },
            nb::call_guard<nb::gil_scoped_release>())
        .def_prop_ro("has_close", [](Runner &r) { return r.runner.driver.close != nullptr; })
        .def_prop_ro("closed_envs",
                     [](Runner &r) {
                         int64_t closed = 0;
                         for (const es_run &run : r.runner.runs)
                             closed += run.closed;
                         return closed;
                     })
        .def_prop_ro("ticket", [](Runner &r) { return r.runner.ticket; })
        .def_prop_ro("width", [](Runner &r) { return int(r.runner.width); })
        .def_prop_ro("counters", [](Runner &r) {
            const es_counters &counters = r.runner.counters;
            return std::tuple{counters.steps, counters.episodes, counters.returns};
        });
}
