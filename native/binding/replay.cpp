// A replay's segment, and the recorder that a worker feeds it through.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <deque>
#include <fcntl.h>
#include <poll.h>
#include <stdexcept>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "gil.h"

extern "C" {
#include "doorbell.h"
#include "replay/adding.h"
#include "replay/expanding.h"
#include "replay/recording.h"
#include "replay/sampling.h"
#include "replay/saving.h"
#include "width.h"
}

namespace nb = nanobind;

namespace {

using Counts = std::array<int64_t, sizeof(es_stats) / sizeof(int64_t)>;
using Receipt = std::array<int64_t, sizeof(es_receipt) / sizeof(int64_t)>;

// The store has changed since the caller last looked.
struct Outdated : std::runtime_error {
    Outdated() : std::runtime_error("the replay has changed") {}
};

void require(bool sound, const char *fault) {
    if (!sound)
        throw std::invalid_argument(fault);
}

[[noreturn]] void raise(PyObject *kind, const char *message) {
    PyErr_SetString(kind, message);
    throw nb::python_error();
}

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
    size_t item_bytes() const { return size_t(view.itemsize); }

    int64_t count(size_t item_bytes) const {
        require(size() % item_bytes == 0, "the bytes are not a whole number of rows");
        return int64_t(size() / item_bytes);
    }

    // The start of `count` items.
    uint8_t *array(size_t start, int64_t count, size_t item_bytes) const {
        require(start <= size() && (!count || item_bytes <= (size() - start) / size_t(count)),
                "the rows do not fit");
        return data() + start;
    }

private:
    Py_buffer view;
};

// Runs without the GIL. False if there were too few rows.
template <typename Call> bool attempt(Call call) {
    es_outcome outcome;
    {
        WithoutGil unlocked;
        outcome = call();
    }
    require(outcome != ES_NOT_FINITE, "errors must be finite");
    require(outcome != ES_UNKNOWN_ID, "ids must come from this replay's samples, and stay int64");
    require(outcome != ES_UNSOUND, "a row or its priority is impossible");
    if (outcome == ES_LOCKED)
        raise(PyExc_TimeoutError, "the replay is locked");
    if (outcome == ES_CLOSED)
        raise(PyExc_BrokenPipeError, "the replay takes no more changes");
    if (outcome == ES_SAVING)
        raise(PyExc_BlockingIOError, "a save has yet to copy the rows that these would overwrite");
    if (outcome == ES_NO_MEMORY)
        throw std::bad_alloc();
    if (outcome == ES_OUTDATED)
        throw Outdated();
    return outcome == ES_DONE;
}

bool is_readable(const void *descriptor) {
    pollfd watched{*static_cast<const int *>(descriptor), POLLIN, 0};
    return poll(&watched, 1, 0) != 0;
}

template <typename Value> bool all_within(const Bytes &array, Value low, Value high) {
    int32_t within = 1;
    const uint8_t *data = array.data();
    for (size_t i = 0, count = array.size() / sizeof(Value); i < count; i++) {
        Value value;
        std::memcpy(&value, data + i * sizeof value, sizeof value);
        within &= (value >= low) & (value <= high);
    }
    return within;
}

template <typename Value> Value get(nb::handle object, const char *name) {
    return nb::cast<Value>(object.attr(name));
}

// From a Column of layout.py.
es_column column_of(nb::handle column) {
    auto [at, bytes, frames, pixels, narrow] =
        nb::cast<std::tuple<size_t, size_t, int32_t, size_t, bool>>(column);
    return es_column{at, bytes, frames, pixels, narrow};
}

// From a StoreLayout of layout.py.
es_store store_of(nb::handle layout) {
    es_store store{};
    store.capacity = get<int64_t>(layout, "capacity");
    store.format.bytes = get<size_t>(layout, "row_bytes");
    store.frames.shift = get<int64_t>(layout, "chunk_shift");
    store.frames.least_chunks = get<int64_t>(layout, "least_chunks");
    store.frames.most_chunks = get<int64_t>(layout, "most_chunks");
    return store;
}

int64_t items_of(int64_t count, int64_t length, bool later) {
    return count * (later ? 1 : std::max<int64_t>(length, 1));
}

// From a SampleLayout of layout.py, and the sample's memory.
std::vector<es_output> outputs_of(nb::handle layout, const Bytes &sample) {
    const int64_t count = get<int64_t>(layout, "count"), length = get<int64_t>(layout, "length");
    const bool positions = get<bool>(layout, "positions");
    std::vector<es_output> outputs;
    for (nb::handle each : layout.attr("outputs")) {
        const es_column column = column_of(each[0]);
        const bool later = nb::cast<bool>(each[1]);
        const size_t bytes = positions && column.frames ? 8 * size_t(column.frames) : column.bytes;
        const int64_t items = items_of(count, length, later);
        outputs.push_back({column, later, sample.array(nb::cast<size_t>(each[2]), items, bytes)});
    }
    return outputs;
}

class Store {
public:
    Store(int descriptor, nb::handle layout, nb::handle parameters, uint64_t seed,
          int64_t timeout_ns)
        : store(store_of(layout)), frame_bytes(get<std::vector<size_t>>(layout, "frame_bytes")) {
        auto number = [&](const char *name) {
            return parameters.attr(name).is_none() ? HUGE_VAL : get<double>(parameters, name);
        };
        store.alpha = number("alpha");
        store.beta = number("beta");
        store.beta_increment = number("beta_increment");
        store.epsilon = number("epsilon");
        store.max_error = number("max_error");
        store.seed = seed;
        store.width = es_pick_width();
        store.timeout_ns = timeout_ns;
        store.format.next_at = get<size_t>(layout, "next_at");
        store.format.flags_at = store.format.next_at - 1;
        store.format.frames = int32_t(frame_bytes.size());
        store.format.frame_bytes = frame_bytes.data();
        struct stat status;
        require(!fstat(descriptor, &status) && size_t(status.st_size) >= es_store_bytes(&store),
                "the segment is too small for the replay");
        writable = (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDWR;
        if (int error = open(descriptor)) {
            errno = error;
            PyErr_SetFromErrno(PyExc_OSError);
            throw nb::python_error();
        }
    }
    Store(const Store &) = delete;
    ~Store() {
        WithoutGil unlocked;
        es_store_close(&store);
    }

    // ---- Rows in and out. ----

    // Each column has an array, whose rows lie `stride` apart, or with none end to end.
    void add(int64_t count, nb::list columns, nb::list arrays, size_t stride, nb::handle errors,
             int64_t sender, int64_t token) {
        Bytes given(errors);
        require(count > 0 && columns.size() == arrays.size(), "there must be rows to add");
        require(!given.size() || given.count(8) == count, "there must be an error for each row");
        std::deque<Bytes> held;
        std::vector<es_input> inputs;
        for (size_t i = 0; i < columns.size(); i++) {
            const es_column column = column_of(columns[i]);
            const Bytes &array = held.emplace_back(arrays[i]);
            const size_t apart = stride ? stride : column.bytes;
            array.array(column.bytes, count - 1, apart);
            inputs.push_back({column, array.data(), apart});
        }
        const es_addition addition{count,
                                   inputs.data(),
                                   int32_t(inputs.size()), //
                                   given.size() ? given.data() : nullptr,
                                   sender,
                                   token};
        attempt([&] { return es_store_add(&store, &addition); });
    }

    int64_t update(nb::handle ids, nb::handle errors) {
        Bytes which(ids), given(errors);
        int64_t count = which.count(8), dropped = 0;
        require(given.count(8) == count, "there must be an error for each id");
        attempt(
            [&] { return es_store_update(&store, which.data(), given.data(), count, &dropped); });
        return dropped;
    }

    bool draw(nb::handle layout, int64_t min_size, bool again, nb::handle target) {
        Bytes out(target, PyBUF_WRITABLE);
        es_draw draw{};
        draw.count = get<int64_t>(layout, "count");
        draw.length = get<int64_t>(layout, "length");
        draw.future = get<bool>(layout, "future");
        draw.positions = get<bool>(layout, "positions");
        draw.min_size = min_size;
        draw.again = again;
        draw.ids = reinterpret_cast<int64_t *>(out.array(0, draw.count, sizeof(int64_t)));
        draw.weights = reinterpret_cast<float *>(
            out.array(get<size_t>(layout, "weights_at"), draw.count, sizeof(float)));
        const std::vector<es_output> outputs = outputs_of(layout, out);
        draw.outputs = outputs.data();
        draw.output_count = int32_t(outputs.size());
        return attempt([&] { return es_store_draw(&store, &draw); });
    }

    // A sample that has the positions of its frames -> the whole sample.
    void expand(nb::handle compact, nb::handle source, nb::handle whole, nb::handle target) {
        Bytes in(source), out(target, PyBUF_WRITABLE);
        const std::vector<es_output> from = outputs_of(compact, in), to = outputs_of(whole, out);
        const int64_t count = get<int64_t>(whole, "count"), length = get<int64_t>(whole, "length");
        require(from.size() == to.size(), "the two layouts must be of one sample");
        std::vector<es_expansion> expansions;
        std::copy(in.data(), from[0].data, out.data()); // The ids and the weights.
        for (size_t i = 0; i < to.size(); i++) {
            const int64_t items = items_of(count, length, to[i].later);
            if (to[i].column.frames)
                expansions.push_back({to[i].column, from[i].data, items, to[i].data});
            else
                std::copy_n(from[i].data, size_t(items) * to[i].column.bytes, to[i].data);
        }
        attempt([&] { return es_store_expand(&store, expansions.data(), int(expansions.size())); });
    }

    std::pair<Counts, double> measure() {
        es_stats stats;
        std::pair<Counts, double> result;
        attempt([&] { return es_store_stats(&store, &stats, &result.second); });
        std::memcpy(result.first.data(), &stats, sizeof stats);
        return result;
    }

    // ---- Saving. ----

    std::array<int64_t, 5> export_rows(int64_t first, int64_t stop, nb::handle states,
                                       nb::handle rows) {
        Bytes state_room(states, PyBUF_WRITABLE), row_room(rows, PyBUF_WRITABLE);
        const int64_t count = state_room.count(ES_STATE_BYTES);
        uint8_t *out = row_room.size() ? row_room.array(0, count, store.format.bytes) : nullptr;
        es_row_block block{first, stop, 0, 0, 0};
        attempt([&] { return es_store_export(&store, &block, count, state_room.data(), out); });
        return {block.first, block.stop, block.low, block.high, block.floor};
    }

    void export_frames(int64_t position, nb::handle target) {
        Bytes out(target, PyBUF_WRITABLE);
        attempt([&] {
            es_frames_read(&store.frames, position, out.data(), out.size());
            return position >= es_frames_floor(&store.frames) ? ES_DONE : ES_OUTDATED;
        });
    }

    std::vector<Receipt> export_receipts() {
        es_receipt receipts[ES_RECEIPTS];
        attempt([&] { return es_store_export_receipts(&store, receipts); });
        std::vector<Receipt> used;
        for (const es_receipt &each : receipts)
            if (each.sender)
                used.push_back({each.sender, each.token, each.stored, each.stop});
        return used;
    }

    // ---- Restoring. ----

    void begin(Counts counts, std::vector<Receipt> receipts) {
        es_stats stats;
        std::memcpy(&stats, counts.data(), sizeof stats);
        require(receipts.size() <= ES_RECEIPTS && stats.oldest <= stats.written &&
                    stats.written - stats.oldest <= store.capacity,
                "its counts are impossible");
        es_store_begin(&store, &stats);
        for (size_t i = 0; i < receipts.size(); i++)
            std::memcpy(&store.header->receipts[i], receipts[i].data(), sizeof(es_receipt));
    }

    void restore_frames(int64_t position, nb::handle frames) {
        Bytes in(frames);
        require(position >= es_frames_floor(&store.frames) &&
                    position <= store.header->frames.head - int64_t(in.size()),
                "its frames are out of place");
        es_frames_write(&store.frames, position, in.data(), in.size());
    }

    void restore_rows(int64_t first, nb::handle states, nb::handle rows) {
        Bytes state_bytes(states), row_bytes(rows);
        const int64_t count = state_bytes.count(ES_STATE_BYTES);
        const uint8_t *in = row_bytes.size() ? row_bytes.array(0, count, store.format.bytes) : 0;
        attempt([&] { return es_store_restore(&store, first, count, state_bytes.data(), in); });
    }

    es_store store;
    bool writable;

private:
    // Returns an errno. Mapping gigabytes takes a while.
    int open(int descriptor) {
        WithoutGil unlocked;
        const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
        const int error = own >= 0 && es_store_open(&store, own, writable) ? 0 : errno;
        if (error && own >= 0)
            close(own);
        return error;
    }

    std::vector<size_t> frame_bytes;
};

class Recorder {
public:
    Recorder(Store &store, nb::handle layout, nb::list leaves, int32_t n_step, double gamma,
             int32_t seats, int32_t mask_size, int64_t wanted_reach, std::vector<int64_t> counts) {
        require(leaves.size() <= ES_MAX_LEAVES, "the observation has too many leaves");
        recording.store = &store.store;
        recording.n_step = n_step;
        recording.gamma = gamma;
        recording.seats = seats;
        recording.wanted_reach = wanted_reach;
        recording.mask = column_of(layout.attr("mask"));
        recording.action = column_of(layout.attr("action"));
        recording.extras = column_of(layout.attr("extras"));
        recording.reward = column_of(layout.attr("reward"));
        recording.discount = column_of(layout.attr("discount"));
        recording.step_reward = column_of(layout.attr("step_reward"));
        recording.player = column_of(layout.attr("player"));
        for (nb::handle leaf : leaves)
            recording.leaves[recording.leaf_count++] = column_of(leaf);
        if (!es_recording_allocate(&recording, counts.data(), int32_t(counts.size()), mask_size)) {
            es_recording_free(&recording);
            throw std::bad_alloc();
        }
    }
    Recorder(const Recorder &) = delete;
    ~Recorder() { es_recording_free(&recording); }

    es_recording recording{};
};

} // namespace

NB_MODULE(replay, module) {
    nb::set_leak_warnings(false);
    nb::exception<Outdated>(module, "Outdated");
    for (auto [name, value] : {std::pair<const char *, int>{"PLAYED", ES_PLAYED},
                               {"FIRST", ES_FIRST},
                               {"TERMINATED", ES_TERMINATED},
                               {"TRUNCATED", ES_TRUNCATED},
                               {"STATE_BYTES", ES_STATE_BYTES}})
        module.attr(name) = value;
    module.def("overhead", [](nb::handle layout) {
        es_store store = store_of(layout);
        store.format.bytes = 0; // Python adds the rows and frames, which may overflow here.
        store.frames.least_chunks = 0;
        return es_store_bytes(&store);
    });
    module.def("is_quiet",
               [](int descriptor) { return descriptor >= 0 && !is_readable(&descriptor); });
    module.def("poll_briefly", [](int descriptor, int64_t span_ns) {
        static thread_local es_waiter waiter;
        WithoutGil unlocked;
        es_poll(is_readable, &descriptor, span_ns, &waiter);
    });
    module.def("floats_within", [](nb::handle array, double low, double high) {
        const Bytes values(array);
        if (values.item_bytes() == sizeof(double))
            return all_within(values, low, high);
        return all_within(values, float(std::max<double>(low, -FLT_MAX)),
                          float(std::min<double>(high, FLT_MAX)));
    });
    module.def("integers_within", [](nb::handle array, int64_t low, int64_t high) {
        return all_within(Bytes(array), low, high);
    });
    nb::class_<Store>(module, "Store")
        .def(nb::init<int, nb::handle, nb::handle, uint64_t, int64_t>())
        .def_ro("writable", &Store::writable)
        .def_prop_ro("ready", [](Store &s) { return s.store.header->row_bytes != 0; })
        .def_prop_rw(
            "bounded", [](Store &s) { return s.store.header->bounded != 0; },
            [](Store &s, bool bounded) { s.store.header->bounded = bounded; })
        .def("add", &Store::add)
        .def("update", &Store::update)
        .def("draw", &Store::draw)
        .def("expand", &Store::expand)
        .def("counts", [](Store &s) { return s.measure().first; })
        .def("total", [](Store &s) { return s.measure().second; })
        .def("reformat", [](Store &s) { attempt([&] { return es_store_reformat(&s.store); }); })
        .def("seal", [](Store &s) { attempt([&] { return es_store_seal(&s.store); }); })
        .def("keep", [](Store &s, int64_t from, int64_t ns) { es_store_keep(&s.store, from, ns); })
        .def("export_rows", &Store::export_rows)
        .def("export_frames", &Store::export_frames)
        .def("export_receipts", &Store::export_receipts)
        .def("mark_saved", [](Store &s, int64_t ns) { s.store.header->stats.saved_ns = ns; })
        .def("begin", &Store::begin)
        .def("restore_log",
             [](Store &s, int64_t floor, int64_t head) {
                 attempt([&] { return es_store_restore_log(&s.store, floor, head); });
             })
        .def("restore_frames", &Store::restore_frames)
        .def("restore_rows", &Store::restore_rows)
        .def("finish", [](Store &s) { es_store_finish(&s.store); });
    nb::class_<Recorder>(module, "Recorder")
        .def(nb::init<Store &, nb::handle, nb::list, int32_t, double, int32_t, int32_t, int64_t,
                      std::vector<int64_t>>(),
             nb::keep_alive<1, 2>())
        .def_prop_ro("capsule", [](Recorder &r) { return nb::capsule(&r.recording.recorder); });
}
