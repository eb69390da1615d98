// A replay's segment, and the recorder that a worker feeds it through.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include <cstring>

extern "C" {
#include "replay/folder.h"
}

namespace nb = nanobind;

namespace {

using Counts = std::array<int64_t, sizeof(es_tally) / sizeof(int64_t)>;

// Contiguous bytes, borrowed for as long as this lives.
class Bytes {
public:
    explicit Bytes(nb::handle object, int flags = PyBUF_SIMPLE) {
        if (PyObject_GetBuffer(object.ptr(), &view, flags))
            throw nb::python_error();
    }
    Bytes(const Bytes &) = delete;
    ~Bytes() { PyBuffer_Release(&view); }

    uint8_t *data() const { return static_cast<uint8_t *>(view.buf); }
    size_t size() const { return size_t(view.len); }

    int64_t count(size_t item_bytes) const {
        if (size() % item_bytes)
            throw std::invalid_argument("the bytes are not a whole number of rows");
        return int64_t(size() / item_bytes);
    }

private:
    Py_buffer view;
};

void require(bool sound, const char *fault) {
    if (!sound)
        throw std::invalid_argument(fault);
}

// Runs without the GIL. False if there were too few rows.
template <typename Call> bool attempt(Call call) {
    es_outcome outcome;
    {
        nb::gil_scoped_release unlocked;
        outcome = call();
    }
    require(outcome != ES_NOT_FINITE, "errors must be finite");
    require(outcome != ES_UNKNOWN_ID, "ids must come from this replay's samples, and stay int64");
    if (outcome == ES_LOCKED) {
        PyErr_SetString(PyExc_TimeoutError, "the replay is locked");
        throw nb::python_error();
    }
    return outcome == ES_DONE;
}

class Store {
public:
    Store(nb::object segment, nb::object parameters, std::vector<size_t> widths, uint64_t seed,
          int64_t patience_ns)
        : memory(segment, PyBUF_WRITABLE), widths(widths) {
        auto number = [&](const char *name) {
            nb::object value = parameters.attr(name);
            return value.is_none() ? HUGE_VAL : nb::cast<double>(value);
        };
        store.capacity = nb::cast<int64_t>(parameters.attr("capacity"));
        store.row_bytes = std::accumulate(widths.begin(), widths.end(), size_t(0));
        store.alpha = number("alpha");
        store.beta = number("beta");
        store.beta_increment = number("beta_increment");
        store.epsilon = number("epsilon");
        store.max_error = number("max_error");
        store.seed = seed;
        store.patience_ns = patience_ns;
        size_t overhead = es_store_overhead(store.capacity);
        require(store.row_bytes && memory.size() >= overhead &&
                    (memory.size() - overhead) / store.row_bytes >= size_t(store.capacity),
                "the segment is too small for the replay");
        es_store_place(&store, memory.data());
    }

    void begin(Counts counts) {
        es_tally tally;
        std::memcpy(&tally, counts.data(), sizeof tally);
        es_store_begin(&store, &tally);
    }

    void restore(int64_t serial, nb::handle records) {
        Bytes in(records);
        require(es_store_restore(&store, serial, in.data(), in.count(8 + store.row_bytes)) ==
                    ES_DONE,
                "a priority is impossible");
    }

    void export_records(int64_t serial, nb::handle records) {
        Bytes out(records, PyBUF_WRITABLE);
        int64_t count = out.count(8 + store.row_bytes);
        attempt([&] { return es_store_export(&store, serial, out.data(), count); });
    }

    void add(nb::handle rows, nb::handle errors) {
        Bytes in(rows), given(errors);
        int64_t count = in.count(store.row_bytes);
        require(!given.size() || given.count(8) == count, "there must be an error for each row");
        attempt([&] {
            return es_store_add(&store, in.data(), count, given.size() ? given.data() : nullptr);
        });
    }

    int64_t update(nb::handle ids, nb::handle errors) {
        Bytes which(ids), given(errors);
        int64_t count = which.count(8), dropped = 0;
        require(given.count(8) == count, "there must be an error for each id");
        attempt(
            [&] { return es_store_update(&store, which.data(), given.data(), count, &dropped); });
        return dropped;
    }

    // `starts` places the ids, the weights and then each column in `target`.
    bool sample(int64_t count, int64_t min_size, nb::handle target, std::vector<size_t> starts) {
        Bytes out(target, PyBUF_WRITABLE);
        require(count > 0 && starts.size() == widths.size() + 2, "there must be a start for each");
        std::vector<uint8_t *> arrays;
        for (size_t i = 0; i < starts.size(); i++) {
            size_t width = i == 0 ? sizeof(int64_t) : i == 1 ? sizeof(float) : widths[i - 2];
            require(starts[i] <= out.size() && width <= (out.size() - starts[i]) / size_t(count),
                    "the sample does not fit");
            arrays.push_back(out.data() + starts[i]);
        }
        es_sample sample{count,
                         reinterpret_cast<int64_t *>(arrays[0]),
                         reinterpret_cast<float *>(arrays[1]),
                         int32_t(widths.size()),
                         widths.data(),
                         arrays.data() + 2};
        return attempt([&] { return es_store_sample(&store, min_size, &sample); });
    }

    std::pair<Counts, double> measure() {
        es_tally tally;
        std::pair<Counts, double> result;
        attempt([&] { return es_store_tally(&store, &tally, &result.second); });
        std::memcpy(result.first.data(), &tally, sizeof tally);
        return result;
    }

    es_store store{};

private:
    Bytes memory;
    std::vector<size_t> widths;
};

class Recorder {
public:
    Recorder(Store &store, int32_t n_step, double gamma, int32_t seats, std::vector<size_t> leaf_at,
             size_t obs_bytes, size_t action_bytes, int32_t mask_size,
             std::vector<int64_t> counts) {
        require(leaf_at.size() <= ES_MAX_LEAVES, "the observation has too many leaves");
        require(store.store.row_bytes == 2 * obs_bytes + action_bytes + (seats > 1 ? 12 : 8) +
                                             (size_t(mask_size) + 7) / 8,
                "the replay's rows are not the pool's");
        folder.store = &store.store;
        folder.n_step = n_step;
        folder.gamma = gamma;
        folder.seats = seats;
        folder.obs_bytes = obs_bytes;
        folder.action_bytes = action_bytes;
        std::copy(leaf_at.begin(), leaf_at.end(), folder.leaf_at);
        if (!es_folder_allocate(&folder, counts.data(), int32_t(counts.size()), mask_size)) {
            es_folder_free(&folder);
            throw std::bad_alloc();
        }
    }
    Recorder(const Recorder &) = delete;
    ~Recorder() { es_folder_free(&folder); }

    es_folder folder{};
};

} // namespace

NB_MODULE(replay, module) {
    nb::set_leak_warnings(false);
    module.def("overhead", es_store_overhead);
    nb::class_<Store>(module, "Store")
        .def(nb::init<nb::object, nb::object, std::vector<size_t>, uint64_t, int64_t>())
        .def_prop_ro("ready", [](Store &s) { return es_store_is_ready(&s.store); })
        .def("begin", &Store::begin)
        .def("restore", &Store::restore)
        .def("finish", [](Store &s) { es_store_finish(&s.store); })
        .def("export", &Store::export_records)
        .def("add", &Store::add)
        .def("update", &Store::update)
        .def("sample", &Store::sample)
        .def("counts", [](Store &s) { return s.measure().first; })
        .def("total", [](Store &s) { return s.measure().second; });
    nb::class_<Recorder>(module, "Recorder")
        .def(nb::init<Store &, int32_t, double, int32_t, std::vector<size_t>, size_t, size_t,
                      int32_t, std::vector<int64_t>>(),
             nb::keep_alive<1, 2>())
        .def_prop_ro("capsule", [](Recorder &r) { return nb::capsule(&r.folder.recorder); });
}
