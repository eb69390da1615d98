// Finished buffers of a segment -> a Batch. The table of columns says which field each one fills.
#pragma once

#include "arrays.h"
#include "gil.h"
#include "segment.h"

#include <algorithm>
#include <array>
#include <cstring>

using Buffers = std::vector<int>; // Ascending.

// One column, ready to be cut into arrays.
struct Column {
    Column(const Segment &segment, nb::handle column)
        : dtype(nb::module_::import_("numpy").attr("dtype")(column.attr("dtype"))),
          shape(attribute<std::vector<npy_intp>>(column, "shape")),
          row_bytes(attribute<size_t>(column, "row_bytes")), start(segment.start_of(column)),
          has_frames(segment.frames_in(column)) {}

    // New memory, or with `data` a read-only view.
    nb::object array(npy_intp rows, uint8_t *data = nullptr) const {
        return owned(PyArray_NewFromDescr(&PyArray_Type, as_dtype(dtype.inc_ref()),
                                          int(shape.size()) + 1, dims_of(rows).data(), nullptr,
                                          data, 0, nullptr));
    }

    // An array for the trainer to keep. The allocator gives large blocks back to the kernel, and
    // their page faults cost more than the copy; so one that the trainer has dropped is used again.
    nb::object recycled(npy_intp rows) const {
        if (size_t(rows) * row_bytes < LEAST_RECYCLED_BYTES)
            return array(rows);
        const Dims dims = dims_of(rows);
        auto found = std::find_if(recent.begin(), recent.end(), [&](nb::object &each) {
            return is_spare(each.ptr(), as_dtype(dtype), int(shape.size()) + 1, dims.data());
        });
        const nb::object chosen = found == recent.end() ? array(rows) : *found;
        if (found == recent.end())
            *--found = chosen;
        std::rotate(recent.begin(), found, found + 1);
        return chosen;
    }

    void copy(nb::handle array, int64_t to, int64_t from, int64_t rows) const {
        std::memcpy(PyArray_BYTES(as_array(array)) + size_t(to) * row_bytes,
                    start + size_t(from) * row_bytes, size_t(rows) * row_bytes);
    }

    nb::object dtype;
    std::vector<npy_intp> shape;
    size_t row_bytes;
    uint8_t *start;
    bool has_frames;

private:
    static constexpr size_t LEAST_RECYCLED_BYTES = 1 << 15;
    using Dims = std::array<npy_intp, NPY_MAXDIMS>;

    Dims dims_of(npy_intp rows) const {
        Dims dims;
        dims[0] = rows;
        std::copy(shape.begin(), shape.end(), dims.begin() + 1);
        return dims;
    }

    // Latest first. A loop may hold two batches, as `obs` and `next_obs`, while it takes a third.
    mutable std::array<nb::object, 3> recent;
};

// The columns of one role, and the struct that they go into.
struct Record {
    static constexpr size_t MOST_FIELDS = 32, MOST_COLUMNS = ES_MAX_LEAVES + 2 * ES_MAX_FIELDS;

    // Room for an array from each column. It costs nothing for those that the pool lacks.
    struct Arrays {
        ~Arrays() { std::for_each(items, items + count, Py_DecRef); }
        void add(nb::object array) { items[count++] = array.release().ptr(); }
        PyObject *items[MOST_COLUMNS];
        size_t count = 0;
    };

    Record(const Segment &segment, nb::object type, const std::string &role, bool host_only)
        : type(type) {
        for (nb::handle name : type.attr("__struct_fields__")) {
            size_t before = columns.size();
            for (nb::handle each : segment.layout.attr("columns").attr("values")())
                if (attribute<std::string>(each, "role") == role &&
                    name.equal(each.attr("field")) &&
                    !(host_only && attribute<bool>(each, "on_device")))
                    row_bytes += columns.emplace_back(segment, each).row_bytes;
            counts.push_back(columns.size() - before);
        }
        if (counts.size() > MOST_FIELDS || columns.size() > MOST_COLUMNS)
            throw std::length_error("a batch has too many fields");
    }

    // `head` are the first fields. Any other gets its one array, a tuple of several, or None.
    nb::object make(std::initializer_list<nb::handle> head, const Arrays &arrays) const {
        PyObject *arguments[MOST_FIELDS], *const *next = arrays.items;
        Arrays tuples;
        for (size_t field = 0; field < counts.size(); next += counts[field++]) {
            arguments[field] = field < head.size() ? head.begin()[field].ptr()
                               : counts[field]     ? *next
                                                   : Py_None;
            if (counts[field] < 2)
                continue;
            tuples.add(owned(arguments[field] = PyTuple_New(Py_ssize_t(counts[field]))));
            for (size_t i = 0; i < counts[field]; i++)
                PyTuple_SET_ITEM(arguments[field], Py_ssize_t(i), Py_NewRef(next[i]));
        }
        return owned(PyObject_Vectorcall(type.ptr(), arguments, counts.size(), nullptr));
    }

    nb::object type;
    std::vector<Column> columns;
    std::vector<size_t> counts; // Of each field's columns.
    size_t row_bytes = 0;
};

class Batches {
public:
    // With `host_only`, the fields that go to a device are left None. Views of pictures and
    // stacks are cut from `pictures`, which is the segment's memory or another mapping of it.
    Batches(const Segment &segment, nb::object pictures, nb::object batch_type,
            nb::object ended_type, bool host_only)
        : segment(segment), pictures(pictures), picture_bytes(pictures, PyBUF_SIMPLE),
          results(segment, batch_type, "result", host_only),
          endings(segment, ended_type, "final", host_only) {
        for (auto &runs : segment.runs)
            edges.push_back(runs.empty() ? edges.back() : runs.back().row + runs.back().count);
        all_ids = owned(PyArray_Arange(0, double(edges.back()), 1, NPY_INT64));
        all_ids.attr("setflags")(false);
        for (size_t buffer = 0; buffer < segment.runs.size(); buffer++)
            buffer_ids.push_back(all_ids[nb::slice(edges[buffer], edges[buffer + 1])]);
    }

    int64_t first_row(int buffer) const { return edges[size_t(buffer)]; }
    int64_t size(int buffer) const { return edges[size_t(buffer) + 1] - first_row(buffer); }

    int64_t size(const Buffers &buffers) const {
        int64_t total = 0;
        for (int buffer : buffers)
            total += size(buffer);
        return total;
    }

    // Clamped, as everything that another process wrote must be before it is used as a size.
    static int64_t ended_in(const Segment::Run &run) {
        return std::min<int64_t>(run.progress->ended, run.count);
    }

    // None unless `await(buffer)` is true of each. One is copied while the workers step the next.
    template <typename Await>
    nb::object make(nb::handle handle, const Buffers &buffers, bool copy, Await await) const {
        const int64_t count = size(buffers), row = first_row(buffers.front());
        copy |= first_row(buffers.back() + 1) - row != count; // Scattered rows have no view.
        Record::Arrays arrays;
        for (const Column &column : results.columns)
            arrays.add(copy ? column.recycled(count) : view(column, row, count));
        int64_t at = 0;
        for (int buffer : buffers) {
            if (!await(buffer))
                return nb::none();
            if (copy)
                copy_results(arrays, at, buffer);
            at += size(buffer);
        }
        nb::object batch = results.make({handle, env_ids(buffers, count), ended(buffers)}, arrays);
        if (segment.rows.packed_infos)
            batch.attr("info") = packed_infos(buffers);
        return batch;
    }

private:
    static constexpr size_t LONG_COPY_BYTES = 1 << 20; // Past this, other threads may run.

    static nb::object new_ids(npy_intp count, int64_t **data) {
        nb::object made = owned(PyArray_SimpleNew(1, &count, NPY_INT64));
        *data = static_cast<int64_t *>(PyArray_DATA(as_array(made)));
        return made;
    }

    nb::object env_ids(const Buffers &buffers, int64_t count) const {
        if (buffers.size() == 1)
            return buffer_ids[size_t(buffers[0])];
        if (count == edges.back())
            return all_ids;
        int64_t *id;
        nb::object ids = new_ids(count, &id);
        for (int buffer : buffers)
            for (int64_t row = first_row(buffer); row < first_row(buffer + 1); row++)
                *id++ = row;
        return ids;
    }

    nb::object view(const Column &column, int64_t row, int64_t count) const {
        const nb::handle memory = column.has_frames ? pictures : segment.memory;
        uint8_t *start = column.has_frames
                             ? picture_bytes.data() + (column.start - segment.view.data())
                             : column.start;
        nb::object made = column.array(count, start + size_t(row) * column.row_bytes);
        PyArray_SetBaseObject(as_array(made), memory.inc_ref().ptr());
        return made;
    }

    void copy_results(const Record::Arrays &arrays, int64_t to, int buffer) const {
        WithoutGil unlocked(size_t(size(buffer)) * results.row_bytes > LONG_COPY_BYTES);
        for (size_t i = 0; i < arrays.count; i++)
            results.columns[i].copy(arrays.items[i], to, first_row(buffer), size(buffer));
    }

    nb::object ended(const Buffers &buffers) const {
        npy_intp total = 0;
        for (int buffer : buffers)
            for (auto &run : segment.runs[size_t(buffer)])
                total += ended_in(run);
        Record::Arrays arrays;
        for (const Column &column : endings.columns)
            arrays.add(column.array(total));
        int64_t *id, *row, at = 0, rows_before = 0;
        nb::object ids = new_ids(total, &id), rows = new_ids(total, &row);
        for (int buffer : buffers) {
            const int64_t shift = rows_before - first_row(buffer);
            for (auto &run : segment.runs[size_t(buffer)]) {
                const int64_t count = std::min(ended_in(run), total - at);
                const int32_t *ended_rows = segment.rows.ended_rows + run.row;
                for (size_t i = 0; count && i < arrays.count; i++)
                    endings.columns[i].copy(arrays.items[i], at, run.row, count);
                for (int64_t i = 0; i < count; i++, at++)
                    row[at] = (id[at] = ended_rows[i]) + shift;
            }
            rows_before += size(buffer);
        }
        return endings.make({ids, rows}, arrays);
    }

    nb::bytes packed_infos(const Buffers &buffers) const {
        std::string all;
        for (int buffer : buffers)
            for (auto &run : segment.runs[size_t(buffer)]) {
                const size_t row_bytes = segment.rows.packed_infos_bytes;
                const uint8_t *area = segment.rows.packed_infos + size_t(run.row) * row_bytes;
                uint32_t size;
                std::memcpy(&size, area, sizeof size);
                all.append(reinterpret_cast<const char *>(area) + sizeof size,
                           std::min<size_t>(size, size_t(run.count) * row_bytes - sizeof size));
            }
        return nb::bytes(all.data(), all.size());
    }

    const Segment &segment;
    const nb::object pictures;
    const Buffer picture_bytes;
    const Record results, endings;
    std::vector<int64_t> edges{0}; // Buffer b is rows edges[b] to edges[b + 1].
    nb::object all_ids;
    std::vector<nb::object> buffer_ids;
};
