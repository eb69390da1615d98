// A buffer's results in a segment -> one frame -> one slot's rows of another segment.
//
// A frame is each result column's rows, then the used rows of each column of the ended table, then
// the infos: end to end, in the layout's order. Two kinds of column have a short form. Rewards and
// flags are often the same for every env, and then travel as one row. Pictures and frame stacks
// travel as their changes (changes.h). A frame that has pictures is compressed, where that pays.
#include "gil.h"
#include "segment.h"

#include <nanobind/stl/array.h>

#include <algorithm>
#include <cstring>
#include <utility>

extern "C" {
#include "changes.h"
#include "width.h"
}

namespace {

constexpr size_t MOST_SHORT = 62;           // Columns past this many always travel whole.
constexpr size_t NARROW_BYTES = 8;          // Wider rows are seldom all alike.
constexpr size_t LONG_COPY_BYTES = 1 << 22; // Past this, other threads may run.
constexpr size_t MOST_COMPRESSED = 1 << 30; // LZ4's blocks are under 2 GiB.
constexpr int RETRY_FRAMES = 32; // After one that did not shrink by a quarter, so many stay plain.

using Run = Segment::Run;
using Contents = std::array<uint64_t, 4>; // See wire.Contents.
using InfoLength = uint32_t;              // Before a run's infos, and before each of their records.

struct Column {
    uint8_t *row(int64_t number) const { return start + size_t(number) * row_bytes; }
    es_pictures pictures(size_t envs) const { return {envs, frames, row_bytes / frames}; }

    uint8_t *start;
    size_t row_bytes;
    uint64_t bit;  // In a frame's `short`; 0 if it has no short form.
    size_t frames; // In a row, if its short form is its changes; otherwise 0.
};

// What travels of a segment.
class Table {
protected:
    Table(nb::object memory, nb::object layout) : segment(memory, layout) {
        for (nb::handle each : layout.attr("of_role")("result")) {
            const size_t bytes = attribute<size_t>(each, "row_bytes"), place = results.size();
            const size_t frames = segment.frames_in(each);
            const bool has_short = place < MOST_SHORT && bytes && (frames || bytes <= NARROW_BYTES);
            results.push_back({segment.start_of(each), bytes, has_short ? uint64_t(1) << place : 0,
                               has_short ? frames : 0});
            has_pictures |= Segment::is_picture(each);
            result_bytes += bytes;
        }
        for (nb::handle each : layout.attr("of_role")("final")) {
            endings.push_back({segment.start_of(each), attribute<size_t>(each, "row_bytes"), 0, 0});
            ending_bytes += endings.back().row_bytes;
        }
    }

    // Where a run's infos lie, after their length, and the room there.
    uint8_t *infos(const Run &run) const {
        return segment.rows.packed_infos + size_t(run.row) * segment.rows.packed_infos_bytes +
               sizeof(InfoLength);
    }

    size_t info_room(const Run &run) const {
        const size_t room = size_t(run.count) * segment.rows.packed_infos_bytes;
        return room ? room - sizeof(InfoLength) : 0;
    }

    const Segment segment;
    std::vector<Column> results, endings;
    size_t result_bytes = 0, ending_bytes = 0; // Of one row.
    bool has_pictures = false;
};

// LZ4 lets go of the GIL while it works.
nb::object call_lz4(nb::handle function, nb::tuple arguments) {
    return owned(
        sleep_if_exiting([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); }));
}

// Gathers each buffer from all of its workers. One thread at a time may use it.
class Packer : Table {
public:
    // With `compress`, the frames cross a network: each relies on the one before it arriving.
    Packer(nb::object memory, nb::object layout, nb::object compress)
        : Table(memory, layout), compress(compress), sent(segment.runs.size()) {}

    // For each buffer, its contents and its frame, which is a copy.
    nb::tuple pack(const std::vector<size_t> &buffers) {
        nb::list described, frames;
        for (size_t buffer : buffers) {
            if (segment.runs.at(buffer).empty())
                throw std::out_of_range("the buffer has no envs");
            Contents contents{};
            frames.append(shrink(gather(buffer, contents), sent[buffer], contents));
            described.append(nb::make_tuple(contents[0], contents[1], contents[2], contents[3]));
        }
        return nb::make_tuple(described, frames);
    }

    // The first env of each of these buffers' runs whose infos had no room. Such a run has one
    // record, a Spill, which alone among records is a msgpack map.
    std::vector<int64_t> spills(const std::vector<size_t> &buffers) const {
        std::vector<int64_t> firsts;
        for (size_t buffer : buffers)
            for (const Run &run : segment.runs.at(buffer))
                if (info_bytes(run) > sizeof(InfoLength) &&
                    infos(run)[sizeof(InfoLength)] >> 4 == 0x8)
                    firsts.push_back(run.index);
        return firsts;
    }

    // The memory that it takes to remember the last pictures.
    size_t kept_bytes() const {
        size_t envs = 0, bytes = 0;
        for (const std::vector<Run> &runs : segment.runs)
            for (const Run &run : runs)
                envs += size_t(run.count);
        for (const Column &column : results)
            if (column.frames && has_changes())
                bytes += envs * column.row_bytes + es_marks_bytes(column.pictures(envs));
        return bytes;
    }

    // The frames so far may not have been read.
    void start_over() {
        for (Sent &each : sent)
            each.known = false;
    }

private:
    // What the other end has of one buffer.
    struct Sent {
        struct Pictures {
            std::vector<uint8_t> rows, marks;
        };
        std::vector<Pictures> columns;
        bool known = false;
        int plain_frames = 0;
    };

    struct Piece {
        const uint8_t *start;
        size_t size;
        Sent::Pictures *before = nullptr; // If it travels as its changes.
    };

    // Clamped, as everything that another process wrote must be before it is used as a size.
    size_t info_bytes(const Run &run) const {
        InfoLength length = 0;
        if (info_room(run))
            std::memcpy(&length, infos(run) - sizeof length, sizeof length);
        return std::min<size_t>(length, info_room(run));
    }

    nb::object gather(size_t buffer, Contents &contents) {
        const std::vector<Run> &runs = segment.runs[buffer];
        const size_t envs = size_t(runs.back().row + runs.back().count - runs[0].row);
        Sent &theirs = sent[buffer];
        const bool known = std::exchange(theirs.known, false);
        size_t size = 0;
        {
            WithoutGil unlocked(envs * result_bytes > LONG_COPY_BYTES);
            pieces.clear();
            theirs.columns.resize(has_changes() ? results.size() : 0);
            for (size_t i = 0; i < results.size(); i++)
                pieces.push_back(
                    cut(results[i], runs[0].row, envs,
                        results[i].frames && has_changes() ? &theirs.columns[i] : nullptr, known,
                        contents[2]));
            add_endings_and_infos(runs, contents);
            for (const Piece &piece : pieces)
                size += piece.size;
        }
        nb::object frame = owned(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(size)));
        uint8_t *out = reinterpret_cast<uint8_t *>(PyBytes_AS_STRING(frame.ptr()));
        {
            WithoutGil unlocked(size > LONG_COPY_BYTES);
            for (size_t i = 0; i < pieces.size(); out += pieces[i++].size)
                if (Sent::Pictures *before = pieces[i].before)
                    es_write_changes(results[i].pictures(envs), pieces[i].start,
                                     before->rows.data(), before->marks.data(), out);
                else
                    std::memcpy(out, pieces[i].start, pieces[i].size);
        }
        theirs.known = true;
        return frame;
    }

    bool has_changes() const { return !compress.is_none(); }

    // A result column's rows, in their short form if they have one now.
    Piece cut(const Column &column, int64_t row, size_t envs, Sent::Pictures *before, bool known,
              uint64_t &short_forms) const {
        const uint8_t *rows = column.row(row);
        const size_t size = envs * column.row_bytes;
        if (before && !known) {
            before->rows.assign(rows, rows + size);
            before->marks.resize(es_marks_bytes(column.pictures(envs)));
            return {before->rows.data(), size};
        }
        if (before) {
            short_forms |= column.bit;
            const size_t changes = es_find_changes(width, column.pictures(envs), rows,
                                                   before->rows.data(), before->marks.data());
            return {rows, changes, before};
        }
        if (column.bit && !column.frames &&
            !std::memcmp(rows, rows + column.row_bytes, size - column.row_bytes)) {
            short_forms |= column.bit;
            return {rows, column.row_bytes};
        }
        return {rows, size};
    }

    void add_endings_and_infos(const std::vector<Run> &runs, Contents &contents) {
        ended.clear();
        for (const Run &run : runs)
            contents[0] +=
                ended.emplace_back(std::min<size_t>(run.progress->ended, size_t(run.count)));
        for (const Column &column : endings)
            for (size_t i = 0; i < runs.size(); i++)
                if (ended[i])
                    pieces.push_back({column.row(runs[i].row), ended[i] * column.row_bytes});
        for (const Run &run : runs)
            if (const size_t size = info_bytes(run)) {
                pieces.push_back({infos(run), size});
                contents[1] += size;
            }
    }

    nb::object shrink(nb::object frame, Sent &theirs, Contents &contents) const {
        const size_t size = nb::len(frame);
        if (!has_pictures || compress.is_none() || size > MOST_COMPRESSED)
            return frame;
        if (theirs.plain_frames)
            return theirs.plain_frames--, frame;
        nb::object shorter = call_lz4(compress, nb::make_tuple(frame));
        if (4 * nb::len(shorter) > 3 * size)
            return theirs.plain_frames = RETRY_FRAMES, frame;
        contents[3] = size;
        return shorter;
    }

    const es_width width = es_pick_width();
    const nb::object compress;
    std::vector<Sent> sent;
    std::vector<Piece> pieces;
    std::vector<size_t> ended;
};

// Fills one slot's runs. It trusts no frame: one that does not fit raises ValueError.
class Unpacker : Table {
public:
    // Buffer b's first env was row `their_rows[b]` where it was packed.
    Unpacker(nb::object memory, nb::object layout, int slot, const std::vector<int64_t> &their_rows,
             nb::object decompress)
        : Table(memory, layout), decompress(decompress), targets(segment.runs.size()) {
        for (size_t buffer = 0; buffer < targets.size(); buffer++)
            for (const Run &run : segment.runs[buffer])
                if (run.slot == slot)
                    targets[buffer] = {&run, run.row - their_rows.at(buffer), {}};
    }

    // Each buffer's count of ended episodes. Doing it again changes nothing.
    std::vector<uint64_t> unpack(const std::vector<size_t> &buffers,
                                 const std::vector<Contents> &contents, nb::sequence frames) {
        require(contents.size() == buffers.size() && nb::len(frames) == buffers.size());
        std::vector<uint64_t> ended;
        for (size_t i = 0; i < buffers.size(); i++) {
            require(buffers[i] < targets.size() && targets[buffers[i]].run);
            Target &target = targets[buffers[i]];
            if (nb::object frame = frames[i]; !frame.is(target.changed_by)) {
                const size_t size = std::min<size_t>(contents[i][3], MOST_COMPRESSED);
                const nb::object plain =
                    size ? call_lz4(decompress, nb::make_tuple(frame, size)) : frame;
                if (scatter(target, contents[i], Buffer(plain, PyBUF_SIMPLE)))
                    target.changed_by = frame;
            }
            ended.push_back(contents[i][0]);
        }
        return ended;
    }

private:
    struct Target {
        const Run *run = nullptr;
        int64_t shift = 0;
        nb::object changed_by; // A stack's changes must not be made twice.
    };

    static void require(bool fits) {
        if (!fits)
            throw std::invalid_argument("the frames do not fit their header");
    }

    // Whether the frame had changes. Nothing is written unless all of it fits.
    bool scatter(const Target &target, const Contents &contents, const Buffer &frame) const {
        const Run &run = *target.run;
        const auto [ended, info_bytes, short_forms, compressed] = contents;
        const size_t envs = size_t(run.count);
        size_t sizes[MOST_SHORT], size = 0;
        for (size_t i = 0; i < results.size(); i++) {
            const Column &column = results[i];
            if (!(short_forms & column.bit))
                size += envs * column.row_bytes;
            else if (!column.frames)
                size += sizes[i] = column.row_bytes;
            else
                size += sizes[i] = es_measure_changes(column.pictures(envs), frame.data() + size,
                                                      frame.size() - size);
            require(size <= frame.size());
        }
        require(ended <= envs && info_bytes <= info_room(run) &&
                size + ended * ending_bytes + info_bytes == frame.size());
        for (size_t i = 0; i < ended; i++) { // The ended table's first column is each env's row.
            int32_t row;
            std::memcpy(&row, frame.data() + size + i * sizeof row, sizeof row);
            require(uint64_t(row + target.shift - run.row) < envs);
        }

        WithoutGil unlocked(envs * result_bytes > LONG_COPY_BYTES);
        const uint8_t *data = frame.data();
        auto take = [&](uint8_t *to, size_t bytes) { std::memcpy(to, data, bytes), data += bytes; };
        bool has_changes = false;
        for (size_t i = 0; i < results.size(); i++) {
            const Column &column = results[i];
            uint8_t *rows = column.row(run.row);
            if (!(short_forms & column.bit)) {
                take(rows, envs * column.row_bytes);
            } else if (column.frames) {
                es_apply_changes(column.pictures(envs), data, rows);
                data += sizes[i], has_changes = true;
            } else {
                take(rows, column.row_bytes);
                repeat(rows, column.row_bytes, envs * column.row_bytes);
            }
        }
        for (const Column &column : endings)
            take(column.row(run.row), ended * column.row_bytes);
        for (int32_t *row = segment.rows.ended_rows + run.row, *end = row + ended; row < end; row++)
            *row = int32_t(*row + target.shift);
        if (info_room(run)) {
            const InfoLength length = InfoLength(info_bytes);
            std::memcpy(infos(run) - sizeof length, &length, sizeof length);
            take(infos(run), length);
        }
        return has_changes;
    }

    static void repeat(uint8_t *rows, size_t filled, size_t size) {
        for (; filled < size; filled *= 2)
            std::memcpy(rows + filled, rows, std::min(filled, size - filled));
    }

    const nb::object decompress;
    std::vector<Target> targets; // By buffer.
};

} // namespace

NB_MODULE(results, module) {
    nb::set_leak_warnings(false); // A pool that is still open at exit is no fault.
    nb::class_<Packer>(module, "Packer")
        .def(nb::init<nb::object, nb::object, nb::object>(), nb::arg(), nb::arg(), nb::arg().none())
        .def("pack", &Packer::pack)
        .def("spills", &Packer::spills)
        .def("kept_bytes", &Packer::kept_bytes)
        .def("start_over", &Packer::start_over);
    nb::class_<Unpacker>(module, "Unpacker")
        .def(nb::init<nb::object, nb::object, int, const std::vector<int64_t> &, nb::object>())
        .def("unpack", &Unpacker::unpack);
}
