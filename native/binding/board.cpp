// The owner's side of a segment: actions in, commands rung, results out as a Batch.
//
// Which buffers are in flight is kept here and changes within single calls, so that Ctrl-C can
// never leave it at odds with the ring.
#include "segment.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <cstring>

extern "C" {
#include "actions.h"
#include "width.h"
}

namespace {

constexpr int WHOLE_POOL = -1, NO_BUFFER = -2;
constexpr size_t LONG_COPY_BYTES = 1 << 20; // Past this, other threads may run meanwhile.

// One column, ready to be cut into arrays.
struct Field {
    Field(const Segment &segment, const std::string &name, bool wanted = true) {
        nb::object column = segment.column(name);
        if (column.is_none() || !wanted)
            return;
        dtype = nb::module_::import_("numpy").attr("dtype")(column.attr("dtype"));
        shape = attribute<std::vector<npy_intp>>(column, "shape");
        row_bytes = attribute<size_t>(column, "row_bytes");
        start = segment.start_of(column);
    }

    // New memory, or with `data` a read-only view. None if the pool has no such column.
    nb::object array(npy_intp rows, char *data = nullptr) const {
        if (!start)
            return nb::none();
        npy_intp dims[NPY_MAXDIMS] = {rows};
        std::copy(shape.begin(), shape.end(), dims + 1);
        PyObject *made = PyArray_NewFromDescr(
            &PyArray_Type, reinterpret_cast<PyArray_Descr *>(dtype.inc_ref().ptr()),
            int(shape.size()) + 1, dims, nullptr, data, 0, nullptr);
        if (!made)
            throw nb::python_error();
        return nb::steal(made);
    }

    void copy(nb::handle array, int64_t to, int64_t from, int64_t rows) const {
        if (start)
            std::memcpy(PyArray_BYTES(reinterpret_cast<PyArrayObject *>(array.ptr())) +
                            size_t(to) * row_bytes,
                        start + size_t(from) * row_bytes, size_t(rows) * row_bytes);
    }

    nb::object dtype;
    std::vector<npy_intp> shape;
    size_t row_bytes = 0;
    char *start = nullptr;
};

bool dtype_of(PyArrayObject *array, es_dtype *dtype) {
    static const int types[] = {NPY_FLOAT32, NPY_FLOAT64, NPY_UINT8, NPY_INT8,
                                NPY_INT16,   NPY_INT32,   NPY_INT64, NPY_BOOL};
    for (int i = 0; i <= ES_BOOL; i++)
        if (PyArray_TYPE(array) == types[i] ||
            (i == ES_INT64 && PyArray_TYPE(array) == NPY_LONGLONG))
            return *dtype = es_dtype(i), true;
    return false;
}

// Calls `type` with `head`, then the arrays. Those past `singles` are an observation's leaves,
// which go in as one argument.
nb::object construct(nb::handle type, std::initializer_list<nb::handle> head, nb::object *arrays,
                     size_t singles, size_t count) {
    nb::object obs = count == singles + 1 || arrays[singles].is_none()
                         ? arrays[singles]
                         : nb::steal(PyTuple_New(Py_ssize_t(count - singles)));
    for (size_t i = singles; !obs.is(arrays[singles]) && i < count; i++)
        PyTuple_SET_ITEM(obs.ptr(), Py_ssize_t(i - singles), arrays[i].inc_ref().ptr());
    PyObject *arguments[16], **next = arguments;
    for (nb::handle argument : head)
        *next++ = argument.ptr();
    *next++ = obs.ptr();
    for (size_t i = 0; i < singles; i++)
        *next++ = arrays[i].ptr();
    PyObject *made = PyObject_Vectorcall(type.ptr(), arguments, size_t(next - arguments), nullptr);
    if (!made)
        throw nb::python_error();
    return nb::steal(made);
}

class CommandQueue {
public:
    CommandQueue(nb::object memory, nb::object layout, nb::object batch_type, nb::object ended_type)
        : segment(memory, layout), control(segment.rows.control), batch_type(batch_type),
          ended_type(ended_type), buffers(int(segment.runs.size())),
          slots(int(segment.runs[0].size())), ticket(es_bell_ticket(&control->requested)),
          action(segment, "action") {
        bool packed = attribute<bool>(layout.attr("plan"), "shows_mask_bits");
        for (const char *name : {"reward", "terminated", "truncated", "mask", "mask_bits", "player",
                                 "restarted", "exact_reward"})
            results.emplace_back(segment, name, packed || std::strcmp(name, "mask_bits"));
        for (const char *name : {"terminated", "returns", "lengths", "mask", "mask_bits", "player"})
            endings.emplace_back(segment, std::string("ended.") + name);
        for (int leaf = 0; leaf < segment.rows.leaves; leaf++) {
            results.emplace_back(segment, "obs." + std::to_string(leaf));
            endings.emplace_back(segment, "ended.obs." + std::to_string(leaf));
            obs_bytes += segment.rows.obs_bytes[leaf];
        }
        for (auto &runs : segment.runs)
            edges.push_back(runs.back().row + runs.back().count);
        nb::object ids = nb::steal(PyArray_Arange(0, double(edges.back()), 1, NPY_INT64));
        if (!ids)
            throw nb::python_error();
        ids.attr("setflags")(false);
        env_ids.push_back(ids);
        for (int buffer = 0; buffer < buffers; buffer++)
            env_ids.push_back(ids[nb::slice(edges[buffer], edges[buffer + 1])]);
    }

    // None once the actions are on their way. Otherwise nothing was sent: (reason, index).
    nb::object send(nb::handle which, nb::handle actions) {
        const int buffer = named(which);
        if (buffer == NO_BUFFER)
            return nb::make_tuple("buffer", 0);
        auto [first, last] = span(buffer);
        for (int each = first; each < last; each++)
            if (!playing || stepping[each])
                return nb::make_tuple("order", each);
        auto *array = reinterpret_cast<PyArrayObject *>(actions.ptr());
        es_dtype dtype;
        int64_t count = edges[last] - edges[first], culprit = 0;
        if (!PyArray_CheckExact(array) || !PyArray_ISCARRAY_RO(array) || !dtype_of(array, &dtype) ||
            size_t(PyArray_NDIM(array)) != action.shape.size() + 1 ||
            PyArray_DIM(array, 0) != count ||
            !std::equal(action.shape.begin(), action.shape.end(), PyArray_DIMS(array) + 1))
            return nb::make_tuple("form", 0);
        static const char *const reasons[] = {nullptr, "value", "masked", "finished"};
        if (es_verdict verdict = es_write_actions(width, &segment.rows, edges[first], count,
                                                  PyArray_DATA(array), dtype, &culprit))
            return nb::make_tuple(reasons[verdict], culprit);
        command(ES_STEP, first, last);
        return nb::none();
    }

    // Resets by the `reset` and `seed` columns. No buffer may be in flight.
    void reset() {
        if (oldest() >= 0)
            throw std::logic_error("a buffer is in flight");
        command(ES_RESET, 0, buffers);
        playing = true;
    }

    uint32_t order(uint64_t id) {
        es_command_write(control, ++ticket, {ES_ORDER, id});
        es_bell_ring(&control->requested, ticket);
        return ticket;
    }

    // The Batch, or None if the buffer is not in flight or its workers took too long.
    nb::object receive(nb::handle which, bool copy, int64_t patience_ns) {
        const int buffer = named(which);
        if (buffer == NO_BUFFER)
            return nb::none();
        auto [first, last] = span(buffer);
        int64_t row = edges[first], count = edges[last] - row;
        for (int each = first; each < last; each++)
            if (!stepping[each])
                return nb::none();
        const uint32_t awaited = tickets[first];
        nb::object arrays[RESULTS + ES_MAX_LEAVES];
        for (size_t i = 0; i < results.size(); i++)
            arrays[i] = copy ? results[i].array(count) : view(results[i], row, count);
        // One buffer is copied while the workers step the next.
        for (int each = first; each < last; each++) {
            if (!wait(tickets[each], patience_ns))
                return nb::none();
            if (copy)
                copy_results(arrays, edges[each] - row, edges[each], edges[each + 1] - edges[each]);
        }
        if (!stepping[first] || tickets[first] != awaited) // Another thread took it meanwhile.
            return nb::none();
        nb::object number = buffer == WHOLE_POOL ? nb::none() : nb::cast(buffer);
        nb::object batch =
            construct(batch_type, {number, env_ids[size_t(buffer + 1)], ended(first, last)}, arrays,
                      RESULTS, results.size());
        if (segment.rows.notes)
            batch.attr("info") = notes(first, last);
        std::fill(stepping + first, stepping + last, false);
        return batch;
    }

    // Undoes `receive`, for a batch that never reached the trainer.
    void put_back(nb::handle which) {
        if (const int buffer = named(which); playing && buffer != NO_BUFFER)
            std::fill(stepping + span(buffer).first, stepping + span(buffer).second, true);
    }

    // The buffer that has been in flight longest, or -1.
    int oldest() const {
        int found = -1;
        for (int buffer = 0; buffer < buffers; buffer++)
            if (stepping[buffer] && (found < 0 || int32_t(tickets[buffer] - tickets[found]) < 0))
                found = buffer;
        return found;
    }

    bool wait(uint32_t awaited, int64_t patience_ns) {
        static thread_local es_waiter waiter;
        for (int slot = 0; slot < slots + followed; slot++)
            if (!es_bell_reached(bell(slot), awaited)) {
                nb::gil_scoped_release unlocked;
                for (; slot < slots + followed; slot++)
                    if (!es_bell_wait(bell(slot), awaited, patience_ns, &waiter))
                        return false;
            }
        return true;
    }

    std::vector<int> late(uint32_t awaited) {
        std::vector<int> found;
        for (int slot = 0; slot < slots + followed; slot++)
            if (!es_bell_reached(bell(slot), awaited))
                found.push_back(slot);
        return found;
    }

    // Drops what is in flight; the pool then needs a reset.
    void abandon() {
        std::fill(stepping, stepping + buffers, false);
        playing = false;
    }

    // For whoever plays a slot's part from Python: the command after the slot's last, or None.
    nb::object command_after(uint32_t done, int64_t patience_ns) {
        static thread_local es_waiter waiter;
        if (!es_bell_reached(&control->requested, done + 1)) {
            nb::gil_scoped_release unlocked;
            es_bell_wait(&control->requested, done + 1, patience_ns, &waiter);
        }
        if (!es_bell_reached(&control->requested, done + 1))
            return nb::none();
        static const char *const ops[] = {"", "step", "reset", "order"};
        es_command command = es_command_read(control, done + 1);
        return nb::make_tuple(done + 1, ops[command.op & 3], command.argument);
    }

    es_slot *slot_at(int slot) {
        if (slot < 0 || slot > slots)
            throw std::out_of_range("no such slot");
        return es_slot_at(control, slot);
    }

    int checked(int buffer) const {
        if (buffer < 0 || buffer >= buffers)
            throw std::out_of_range("no such buffer");
        return buffer;
    }

    Segment segment;
    es_control *control;
    nb::object batch_type, ended_type;
    const int buffers, slots;
    uint32_t ticket, tickets[ES_MAX_BUFFERS] = {};
    bool playing = false, stepping[ES_MAX_BUFFERS] = {};
    bool followed = false; // Also wait for the slot after the workers', which a copier rings.
    bool copies_final_obs = true; // Otherwise `ended.obs` is None: a device has its own copy.

private:
    static constexpr size_t RESULTS = 8, ENDINGS = 6; // Fields before the observation's leaves.

    // None means the whole pool.
    int named(nb::handle which) const {
        int buffer;
        if (which.is_none())
            return WHOLE_POOL;
        bool whole_number = PyIndex_Check(which.ptr()) && nb::try_cast(which, buffer);
        return whole_number && buffer >= 0 && buffer < buffers ? buffer : NO_BUFFER;
    }

    std::pair<int, int> span(int buffer) const {
        return buffer == WHOLE_POOL ? std::pair{0, buffers} : std::pair{buffer, buffer + 1};
    }

    uint32_t *bell(int slot) { return &es_slot_at(control, slot)->completed; }

    void command(es_op op, int first, int last) {
        for (int buffer = first; buffer < last; buffer++) {
            es_command_write(control, tickets[buffer] = ++ticket, {op, uint64_t(buffer)});
            stepping[buffer] = true;
        }
        es_bell_ring(&control->requested, ticket);
    }

    nb::object view(const Field &field, int64_t row, int64_t count) {
        if (!field.start)
            return nb::none();
        nb::object made = field.array(count, field.start + size_t(row) * field.row_bytes);
        PyArray_SetBaseObject(reinterpret_cast<PyArrayObject *>(made.ptr()),
                              segment.memory.inc_ref().ptr());
        return made;
    }

    void copy_results(nb::object *arrays, int64_t to, int64_t from, int64_t count) {
        PyThreadState *paused =
            size_t(count) * obs_bytes > LONG_COPY_BYTES ? PyEval_SaveThread() : nullptr;
        for (size_t i = results.size(); i--;)
            results[i].copy(arrays[i], to, from, count);
        if (paused)
            PyEval_RestoreThread(paused);
    }

    // Clamped, as everything that another process wrote must be before it is used as a size.
    int64_t ended_in(int buffer, int slot) {
        return std::min<int64_t>(es_slot_at(control, slot)->ended[buffer],
                                 segment.runs[size_t(buffer)][size_t(slot)].count);
    }

    nb::object ended(int first, int last) {
        npy_intp total = 0;
        for (int buffer = first; buffer < last; buffer++)
            for (int slot = 0; slot < slots; slot++)
                total += ended_in(buffer, slot);
        nb::object arrays[ENDINGS + ES_MAX_LEAVES];
        const size_t copied = copies_final_obs ? endings.size() : ENDINGS;
        for (size_t i = 0; i < endings.size(); i++)
            arrays[i] = i < copied ? endings[i].array(total) : nb::none();
        nb::object ids = endings[2].array(total), rows = endings[2].array(total); // As `lengths`.
        auto *id =
            static_cast<int64_t *>(PyArray_DATA(reinterpret_cast<PyArrayObject *>(ids.ptr())));
        auto *row =
            static_cast<int64_t *>(PyArray_DATA(reinterpret_cast<PyArrayObject *>(rows.ptr())));
        const int64_t first_row = edges[first];
        int64_t at = 0;
        for (int buffer = first; buffer < last; buffer++)
            for (int slot = 0; slot < slots; slot++) {
                int64_t from = segment.runs[size_t(buffer)][size_t(slot)].row;
                int64_t count = std::min(ended_in(buffer, slot), total - at);
                for (size_t i = 0; count && i < copied; i++)
                    endings[i].copy(arrays[i], at, from, count);
                for (int64_t i = 0; i < count; i++, at++)
                    row[at] = (id[at] = segment.rows.ended_rows[from + i]) - first_row;
            }
        return construct(ended_type, {ids, rows}, arrays, ENDINGS, endings.size());
    }

    nb::bytes notes(int first, int last) {
        std::string all;
        for (int buffer = first; buffer < last; buffer++)
            for (auto &run : segment.runs[size_t(buffer)]) {
                if (!run.count)
                    continue;
                const uint8_t *area =
                    segment.rows.notes + size_t(run.row) * segment.rows.notes_bytes;
                uint32_t size;
                std::memcpy(&size, area, sizeof size);
                all.append(
                    reinterpret_cast<const char *>(area) + sizeof size,
                    std::min<size_t>(size, size_t(run.count) * segment.rows.notes_bytes - 4));
            }
        return nb::bytes(all.data(), all.size());
    }

    const es_width width = es_pick_width();
    Field action;
    std::vector<Field> results, endings;
    size_t obs_bytes = 0;
    std::vector<int64_t> edges{0};   // Buffer b is rows edges[b] to edges[b + 1].
    std::vector<nb::object> env_ids; // The whole pool's, then each buffer's.
};

} // namespace

NB_MODULE(board, module) {
    if (PyArray_ImportNumPyAPI() < 0)
        throw nb::python_error();
    nb::set_leak_warnings(false); // A pool that is still open at exit is no fault.
    nb::class_<CommandQueue>(module, "CommandQueue")
        .def(nb::init<nb::object, nb::object, nb::object, nb::object>())
        .def("send", &CommandQueue::send, nb::arg().none(), nb::arg().none())
        .def("reset", &CommandQueue::reset)
        .def("order", &CommandQueue::order)
        .def("receive", &CommandQueue::receive, nb::arg().none(), nb::arg(), nb::arg())
        .def("put_back", &CommandQueue::put_back, nb::arg().none())
        .def("oldest", &CommandQueue::oldest)
        .def("wait", &CommandQueue::wait)
        .def("late", &CommandQueue::late)
        .def("abandon", &CommandQueue::abandon)
        .def("is_stepping",
             [](CommandQueue &b, int buffer) { return b.stepping[b.checked(buffer)]; })
        .def("ticket_of", [](CommandQueue &b, int buffer) { return b.tickets[b.checked(buffer)]; })
        .def("command_after", &CommandQueue::command_after)
        .def("complete", [](CommandQueue &b, int slot,
                            uint32_t ticket) { es_bell_ring(&b.slot_at(slot)->completed, ticket); })
        .def("ended_count", [](CommandQueue &b, int slot,
                               int buffer) { return b.slot_at(slot)->ended[b.checked(buffer)]; })
        .def("set_ended_count",
             [](CommandQueue &b, int slot, int buffer, uint32_t count) {
                 b.slot_at(slot)->ended[b.checked(buffer)] = count;
             })
        .def_ro("ticket", &CommandQueue::ticket)
        .def_ro("playing", &CommandQueue::playing)
        .def_rw("followed", &CommandQueue::followed)
        .def_rw("copies_final_obs", &CommandQueue::copies_final_obs);
}
