// The owner's side of a segment: actions in, commands rung, results out.
//
// Which buffers are in flight is kept here and changes within single calls, so that an exception
// from a signal handler can never leave it at odds with the rings.
//
// Methods take buffers as `which`: None for all, a sequence, or a batch's handle. With fixed
// buffers a handle is a buffer. With first-ready batches it stands for those that `choose` picked.
#include "batches.h"
#include "gil.h"

#include <nanobind/stl/pair.h>

#include <memory>

extern "C" {
#include "actions.h"
#include "width.h"
}

namespace {

constexpr int64_t LOOK_EVERY_NS = 50'000'000;

thread_local es_waiter waiter;

bool dtype_of(PyArrayObject *array, es_dtype *dtype) {
    static const int types[] = {NPY_FLOAT32, NPY_FLOAT64, NPY_UINT8, NPY_INT8,
                                NPY_INT16,   NPY_INT32,   NPY_INT64, NPY_BOOL};
    for (int i = 0; i <= ES_BOOL; i++)
        if (PyArray_TYPE(array) == types[i] ||
            (i == ES_INT64 && PyArray_TYPE(array) == NPY_LONGLONG))
            return *dtype = es_dtype(i), true;
    return false;
}

bool await_bell(uint32_t *bell, uint32_t count, int64_t timeout_ns) {
    if (bool reached = es_bell_reached(bell, count); reached || timeout_ns <= 0)
        return reached;
    WithoutGil unlocked;
    return es_bell_wait(bell, count, timeout_ns, &waiter);
}

class CommandQueue {
public:
    CommandQueue(nb::object memory, nb::object layout, nb::object read_only)
        : segment(memory, layout), pictures(read_only.is_none() ? memory : read_only),
          control(segment.rows.control), action(segment, segment.column("action")),
          per_batch(attribute<size_t>(layout.attr("plan"), "buffers_per_batch")),
          states(segment.runs.size()), slots(size_t(segment.slots)) {
        for (int buffer = 0; size_t(buffer) < states.size(); buffer++) {
            if (!runs(buffer).empty())
                all.push_back(buffer);
            if (!per_batch)
                state(buffer).handled = {buffer};
        }
        if (per_batch)
            want_news();
    }

    void make_batches(nb::object batch_type, nb::object ended_type, bool host_only) {
        batches = std::make_unique<Batches>(segment, pictures, batch_type, ended_type, host_only);
    }

    void want_news() { es_hint_write(&control.news->wanted, 1); }
    void mark_remote() { es_hint_write(&control.news->remote, 1); }

    // ---- Commands. ----

    // None once the actions are on their way. Otherwise nothing was sent: (reason, index).
    nb::object send(nb::handle which, nb::handle actions) {
        Buffers listed;
        const Buffers &buffers = resolve(which, listed);
        if (buffers.empty())
            return nb::make_tuple("buffer", 0);
        int64_t count = 0;
        for (int buffer : buffers) {
            if (!playing || state(buffer).in_flight)
                return nb::make_tuple("order", buffer);
            count += size(buffer);
        }
        PyArrayObject *array = as_array(actions);
        es_dtype dtype;
        if (!PyArray_CheckExact(array) || !PyArray_ISCARRAY_RO(array) || !dtype_of(array, &dtype) ||
            size_t(PyArray_NDIM(array)) != action.shape.size() + 1 ||
            PyArray_DIM(array, 0) != count ||
            !std::equal(action.shape.begin(), action.shape.end(), PyArray_DIMS(array) + 1))
            return nb::make_tuple("form", 0);
        static const char *const reasons[] = {nullptr, "value", "masked", "finished"};
        int64_t at = 0, culprit = 0;
        for (int buffer : buffers) {
            const char *own = PyArray_BYTES(array) + size_t(at) * es_dtype_bytes(dtype);
            if (es_verdict verdict = es_write_actions(width, &segment.rows, runs(buffer)[0].row,
                                                      size(buffer), own, dtype, &culprit))
                return nb::make_tuple(reasons[verdict], at + culprit);
            at += size(buffer) * segment.rows.action_size;
        }
        command(ES_STEP, buffers);
        return nb::none();
    }

    // Resets by the `reset` and `seed` columns. No buffer may be in flight.
    void reset() {
        if (oldest() >= 0)
            throw std::logic_error("a buffer is in flight");
        command(ES_RESET, all);
        playing = true;
    }

    // These slots must have answered their last call.
    void call(const std::vector<int> &called) {
        for (int slot : called) {
            Slot &own = slots.at(size_t(slot));
            own.calls++;
            es_command_write(&control, slot, ++own.commands, {ES_CALL, 0});
            es_bell_ring(&control.slots[slot].requested, own.commands);
        }
    }

    uint32_t next_call(size_t slot) { return (slots.at(slot).calls + 1) & INT32_MAX; }

    // Drops what is in flight; the pool then needs a reset.
    void abandon() {
        for (State &each : states)
            each.in_flight = false;
        playing = false;
    }

    // ---- Waits. Each is false, or empty, if the workers took too long. ----

    bool wait(nb::handle which, int64_t timeout_ns) {
        Buffers listed;
        for (int buffer : Buffers(resolve(which, listed)))
            if (!wait_for(buffer, timeout_ns))
                return false;
        return true;
    }

    bool wait_for_answers(int64_t timeout_ns) {
        for (size_t slot = 0; slot < slots.size(); slot++)
            if (!await_bell(&control.slots[slot].answered, slots[slot].calls, timeout_ns))
                return false;
        return true;
    }

    // The first `count` buffers in flight to be finished, or all if there are fewer. Those that
    // were sent longest ago go first, so that none starves.
    Buffers first_ready(size_t count, int64_t timeout_ns) {
        for (const int64_t deadline = es_now_ns() + timeout_ns;;) {
            const uint32_t heard = es_bell_count(&control.news->bell);
            Buffers ready;
            int busy = -1;
            for (int buffer : all)
                if (state(buffer).in_flight && wait_for(buffer, 0))
                    ready.push_back(buffer);
                else if (state(buffer).in_flight)
                    busy = buffer;
            const int64_t now = es_now_ns();
            if (busy < 0 || ready.size() >= count) {
                // The others could hide a dead or stuck worker for ever, so make the caller look.
                if (busy >= 0 && per_batch && now - looked_at > LOOK_EVERY_NS)
                    return looked_at = now, Buffers();
                if (ready.size() > count) {
                    std::nth_element(ready.begin(), ready.begin() + ptrdiff_t(count), ready.end(),
                                     [&](int a, int b) { return state(a).turn < state(b).turn; });
                    ready.resize(count);
                    std::sort(ready.begin(), ready.end());
                }
                return ready;
            }
            if (!(all.size() == 1 ? wait_for(busy, deadline - now)
                                  : await_bell(&control.news->bell, heard + 1, deadline - now)))
                return {};
        }
    }

    // The handle of the batch that comes next, or -1.
    int choose(int64_t timeout_ns) {
        if (!per_batch)
            return oldest();
        Buffers chosen = first_ready(per_batch, timeout_ns);
        for (int buffer : chosen)
            state(buffer).handled.clear();
        return chosen.empty() ? -1 : (state(chosen[0]).handled = chosen)[0];
    }

    // The slots that have yet to finish these buffers.
    std::vector<int> late(nb::handle which) {
        Buffers listed;
        std::vector<int> found;
        for (int buffer : resolve(which, listed))
            for (auto &run : runs(buffer))
                if (!es_bell_reached(&run.progress->completed, state(buffer).commands))
                    found.push_back(run.slot);
        std::sort(found.begin(), found.end());
        found.erase(std::unique(found.begin(), found.end()), found.end());
        return found;
    }

    std::vector<int> unanswered() {
        std::vector<int> found;
        for (size_t slot = 0; slot < slots.size(); slot++)
            if (!es_bell_reached(&control.slots[slot].answered, slots[slot].calls))
                found.push_back(int(slot));
        return found;
    }

    // For each slot, a number that changes whenever it finishes a command, or a part of one.
    std::vector<uint32_t> progress() {
        std::vector<uint32_t> sums;
        for (size_t slot = 0; slot < slots.size(); slot++)
            sums.push_back(es_bell_count(&control.slots[slot].answered));
        for (auto &buffer : segment.runs)
            for (auto &run : buffer)
                sums[size_t(run.slot)] += es_bell_count(&run.progress->completed) +
                                          uint32_t(es_hint_read(&run.progress->ticks));
        return sums;
    }

    // ---- Results. ----

    // The Batch, or None if it is not in flight or its workers took too long.
    nb::object receive(nb::handle which, bool copy, int64_t timeout_ns) {
        Buffers listed;
        const Buffers *buffers = &resolve(which, listed);
        if (per_batch) // Another thread could change a handle's meaning during the wait.
            buffers = &(listed = *buffers);
        if (buffers->empty() || !batches)
            return nb::none();
        for (int buffer : *buffers)
            if (!state(buffer).in_flight)
                return nb::none();
        const State &first = state(buffers->front());
        const uint64_t turn = first.turn;
        nb::object batch =
            batches->make(which.is_none() ? nb::none() : nb::cast(buffers->front()), *buffers, copy,
                          [&](int buffer) { return wait_for(buffer, timeout_ns); });
        if (batch.is_none() || !first.in_flight || first.turn != turn) // Another thread took it.
            return nb::none();
        take(*buffers);
        return batch;
    }

    void take(const Buffers &buffers) {
        taken++;
        for (int buffer : buffers) {
            state(buffer).in_flight = false;
            state(buffer).taken = taken;
        }
    }

    // Undoes each `receive` since `taken` was `mark`: its batch never reached the trainer.
    void put_back(uint64_t mark) {
        for (State &each : states)
            each.in_flight |= playing && each.taken > mark;
    }

    int oldest() {
        int found = -1;
        for (int buffer : all)
            if (state(buffer).in_flight && (found < 0 || state(buffer).turn < state(found).turn))
                found = buffer;
        return found;
    }

    Buffers in_flight() {
        Buffers found;
        std::copy_if(all.begin(), all.end(), std::back_inserter(found),
                     [&](int buffer) { return state(buffer).in_flight; });
        return found;
    }

    Buffers buffers_of(nb::handle which) {
        Buffers listed;
        return resolve(which, listed);
    }

    // For each run of a finished buffer, its rows of the ended table.
    std::vector<int64_t> ended_counts(int buffer) {
        std::vector<int64_t> counts;
        for (auto &run : runs(buffer))
            counts.push_back(Batches::ended_in(run));
        return counts;
    }

    // ---- For a transport that plays a slot's part itself. ----

    // The count of the slot's commands, and the buffers of those after the first `done`, in turn.
    // A reset needs all buffers idle, so it is never followed by a step that is not yet done.
    nb::tuple commands_after(int slot, uint32_t done) {
        Slot &own = slots.at(size_t(slot));
        if (own.buffers.empty())
            for (int buffer : all)
                if (run_of(buffer, slot))
                    own.buffers.push_back(buffer);
        Buffers buffers;
        es_command command{};
        while (done != own.commands) {
            command = es_command_read(&control, slot, ++done);
            buffers.push_back(own.buffers[command.run]);
        }
        return nb::make_tuple(done, command.op == ES_RESET, buffers);
    }

    // Calls `then`, a built-in, before any signal handler can run.
    void complete(int slot, const Buffers &buffers, const std::vector<uint32_t> &ended,
                  nb::handle then) {
        for (size_t i = 0; i < buffers.size(); i++)
            if (const Segment::Run *run = run_of(buffers[i], slot)) {
                run->progress->ended = ended.empty() ? 0 : ended.at(i);
                es_bell_ring(&run->progress->completed, state(buffers[i]).commands);
            }
        then();
    }

    // ---- For a copier. ----

    // Each buffer that the workers have finished since it was last listed, and its count.
    std::vector<std::pair<int, uint32_t>> newly_finished(int64_t timeout_ns) {
        std::vector<std::pair<int, uint32_t>> found;
        for (;;) {
            const uint32_t heard = es_bell_count(&control.news->bell);
            for (int buffer : all) {
                const uint32_t count = es_bell_count(&runs(buffer)[0].progress->completed);
                bool is_new = count != state(buffer).commands;
                for (auto &run : runs(buffer))
                    is_new &= es_bell_count(&run.progress->completed) == count;
                if (is_new)
                    found.emplace_back(buffer, state(buffer).commands = count);
            }
            if (!found.empty() || !await_bell(&control.news->bell, heard + 1, timeout_ns))
                return found;
        }
    }

    void report_staged(int buffer, uint32_t count) {
        es_report(&control, &control.staged[size_t(buffer) % states.size()], count);
    }

    bool playing = false;
    bool awaits_copier = false; // A buffer is finished only once a copier has staged it.
    uint64_t turns = 0;         // Buffers sent, so far.
    uint64_t taken = 0;         // Batches, so far.

private:
    struct State {
        uint32_t commands = 0;
        bool in_flight = false;
        uint64_t turn = 0, taken = 0; // When it was last sent, and last received.
        Buffers handled;              // What its number stands for as a handle.
    };

    struct Slot {
        uint32_t commands = 0, calls = 0, rung = 0;
        Buffers buffers;
    };

    State &state(int buffer) { return states.at(size_t(buffer)); }
    const std::vector<Segment::Run> &runs(int buffer) { return segment.runs.at(size_t(buffer)); }

    int64_t size(int buffer) {
        return runs(buffer).back().row + runs(buffer).back().count - runs(buffer)[0].row;
    }

    const Segment::Run *run_of(int buffer, int slot) {
        for (auto &run : runs(buffer))
            if (run.slot == slot)
                return &run;
        return nullptr;
    }

    // Empty unless `which` names distinct buffers that have envs. It may fill `listed`.
    const Buffers &resolve(nb::handle which, Buffers &listed) {
        auto exists = [&](int buffer) {
            return size_t(buffer) < states.size() && runs(buffer).size();
        };
        if (which.is_none())
            return all;
        if (int handle; PyIndex_Check(which.ptr()))
            return nb::try_cast(which, handle) && exists(handle) ? state(handle).handled : listed;
        if (!PyTuple_CheckExact(which.ptr()) || !nb::try_cast(which, listed) ||
            !std::all_of(listed.begin(), listed.end(), exists) ||
            std::adjacent_find(listed.begin(), listed.end(), std::greater_equal()) != listed.end())
            listed.clear();
        return listed;
    }

    bool wait_for(int buffer, int64_t timeout_ns) {
        const uint32_t count = state(buffer).commands;
        if (awaits_copier)
            return await_bell(&control.staged[buffer].completed, count, timeout_ns);
        for (auto &run : runs(buffer))
            if (!await_bell(&run.progress->completed, count, timeout_ns))
                return false;
        return true;
    }

    void command(es_op op, const Buffers &buffers) {
        for (int buffer : buffers) {
            State &own = state(buffer);
            own.commands++;
            own.in_flight = true;
            own.turn = ++turns;
            for (auto &run : runs(buffer))
                es_command_write(&control, run.slot, ++slots[size_t(run.slot)].commands,
                                 {op, run.place});
        }
        for (int buffer : buffers)
            for (auto &run : runs(buffer))
                if (Slot &slot = slots[size_t(run.slot)]; slot.rung != slot.commands)
                    es_bell_ring(&control.slots[run.slot].requested, slot.rung = slot.commands);
        if (per_batch) // The handles are spent. `buffers` may be one of these lists.
            for (int buffer : Buffers(buffers))
                state(buffer).handled.clear();
    }

    const Segment segment;
    const nb::object pictures; // See Batches.
    const es_control control;
    const Column action;
    const es_width width = es_pick_width();
    const size_t per_batch; // Buffers in a first-ready batch; 0 if buffers are fixed.
    std::unique_ptr<Batches> batches;
    std::vector<State> states;
    std::vector<Slot> slots;
    Buffers all; // Those that have envs.
    int64_t looked_at = 0;
};

} // namespace

NB_MODULE(queue, module) {
    if (PyArray_ImportNumPyAPI() < 0)
        throw nb::python_error();
    nb::set_leak_warnings(false); // A pool that is still open at exit is no fault.
    using Q = CommandQueue;
    nb::class_<Q>(module, "CommandQueue")
        .def(nb::init<nb::object, nb::object, nb::object>(), nb::arg(), nb::arg(),
             nb::arg("read_only") = nb::none())
        .def("make_batches", &Q::make_batches)
        .def("want_news", &Q::want_news)
        .def("mark_remote", &Q::mark_remote)
        .def("send", &Q::send, nb::arg().none(), nb::arg().none())
        .def("reset", &Q::reset)
        .def("call", &Q::call)
        .def("next_call", &Q::next_call)
        .def("abandon", &Q::abandon)
        .def("wait", &Q::wait, nb::arg().none(), nb::arg())
        .def("wait_for_answers", &Q::wait_for_answers)
        .def("first_ready", &Q::first_ready)
        .def("choose", &Q::choose)
        .def("late", &Q::late, nb::arg().none())
        .def("unanswered", &Q::unanswered)
        .def("progress", &Q::progress)
        .def("receive", &Q::receive, nb::arg().none(), nb::arg(), nb::arg())
        .def("take", &Q::take)
        .def("put_back", &Q::put_back)
        .def("oldest", &Q::oldest)
        .def("in_flight", &Q::in_flight)
        .def("buffers_of", &Q::buffers_of, nb::arg().none())
        .def("ended_counts", &Q::ended_counts)
        .def("commands_after", &Q::commands_after)
        .def("complete", &Q::complete)
        .def("newly_finished", &Q::newly_finished)
        .def("report_staged", &Q::report_staged)
        .def_rw("playing", &Q::playing)
        .def_ro("turns", &Q::turns)
        .def_ro("taken", &Q::taken)
        .def_rw("awaits_copier", &Q::awaits_copier);
}
