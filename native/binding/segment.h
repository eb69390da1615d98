// A mapped segment, seen through the Python Layout that describes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>
#include <vector>

extern "C" {
#include "driver.h"
}

namespace nb = nanobind;

// NumPy's names, in the order of es_dtype.
inline const char *const DTYPE_NAMES[] = {"float32", "float64", "uint8", "int8",
                                          "int16",   "int32",   "int64", "bool"};

inline es_dtype dtype_named(const std::string &name) {
    for (int dtype = 0; dtype <= ES_BOOL; dtype++)
        if (name == DTYPE_NAMES[dtype])
            return es_dtype(dtype);
    throw std::invalid_argument("no such dtype: " + name);
}

template <typename T> T attribute(nb::handle object, const char *name) {
    return nb::cast<T>(object.attr(name));
}

inline nb::object owned(PyObject *made) {
    if (!made)
        throw nb::python_error();
    return nb::steal(made);
}

// The bytes of a Python object.
class Buffer {
public:
    explicit Buffer(nb::handle object, int flags = PyBUF_WRITABLE) {
        if (PyObject_GetBuffer(object.ptr(), &view, flags))
            throw nb::python_error();
    }
    Buffer(const Buffer &) = delete;
    ~Buffer() { PyBuffer_Release(&view); }

    uint8_t *data() const { return static_cast<uint8_t *>(view.buf); }
    size_t size() const { return size_t(view.len); }

private:
    Py_buffer view;
};

// Keeps the memory mapped for as long as it lives.
class Segment {
public:
    struct Run {
        int64_t row, count, index;
        int buffer, slot;
        uint32_t place; // Among its slot's runs.
        es_progress *progress;
    };

    Segment(nb::object memory, nb::object layout)
        : memory(memory), layout(layout), view(memory),
          slots(attribute<int>(layout.attr("plan"), "slots")),
          low(attribute<std::vector<int32_t>>(layout, "action_low")),
          high(attribute<std::vector<int32_t>>(layout, "action_high")) {
        if (view.size() < attribute<size_t>(layout, "size"))
            throw std::invalid_argument("the segment is smaller than its layout");
        nb::object plan = layout.attr("plan");
        std::string autoreset = attribute<std::string>(plan, "autoreset");
        rows.autoreset = autoreset == "same_step"   ? ES_SAME_STEP
                         : autoreset == "next_step" ? ES_NEXT_STEP
                                                    : ES_DISABLED;
        rows.agents = attribute<int32_t>(plan.attr("spec"), "row_multiple");
        rows.seats = attribute<int32_t>(plan.attr("spec"), "seats");
        rows.packed_infos_bytes = attribute<size_t>(plan.attr("spec"), "packed_infos_bytes");
        rows.action_dtype = dtype_named(attribute<std::string>(column("action"), "dtype"));
        rows.action_size = attribute<int32_t>(layout, "action_size");
        rows.action_low = low.empty() ? nullptr : low.data();
        rows.action_high = high.empty() ? nullptr : high.data();
        rows.packed_actions = attribute<bool>(plan.attr("spec").attr("action"), "is_packed");
        rows.mask_size = attribute<int32_t>(layout, "mask_size");
        rows.mask_words = (rows.mask_size + 63) / 64;
        find_columns();
        find_runs();
    }

    // The Column of that name, or None.
    nb::object column(const std::string &name) const {
        return layout.attr("columns").attr("get")(name);
    }

    uint8_t *start_of(nb::handle column) const {
        return column.is_none() ? nullptr : view.data() + attribute<size_t>(column, "offset");
    }

    static bool is_picture(nb::handle column) {
        return attribute<size_t>(column, "row_bytes") >= LEAST_PIXELS &&
               attribute<std::string>(column, "dtype") == "uint8";
    }

    // The frames in a row of a result that crosses a network as its changes; otherwise 0.
    size_t frames_in(nb::handle column) const {
        const size_t stack = attribute<size_t>(layout.attr("plan").attr("spec"), "frame_stack");
        const bool is_stack = stack > 1 && attribute<std::string>(column, "name") == "obs.0";
        return is_stack ? stack : is_picture(column);
    }

    nb::object memory, layout;
    const Buffer view;
    const int slots;
    es_rows rows{};
    std::vector<std::vector<Run>> runs; // By buffer. None is empty.

private:
    static constexpr size_t LEAST_PIXELS = 1024; // In one env's uint8 array, to be a picture.

    void find_columns() {
#define ES_POINT(type, member, name) rows.member = reinterpret_cast<type *>(start_of(column(name)));
        ES_COLUMNS(ES_POINT)
#undef ES_POINT
        rows.leaves = find_numbered("obs.", rows.obs, rows.obs_bytes, ES_MAX_LEAVES);
        rows.infos = find_numbered("info.", rows.info, rows.info_bytes, ES_MAX_FIELDS);
        for (nb::handle each : layout.attr("columns").attr("values")())
            if (nb::object from = column(attribute<std::string>(each, "keeps")); !from.is_none())
                rows.final[rows.finals++] = {start_of(each), start_of(from),
                                             attribute<size_t>(each, "row_bytes")};
    }

    int32_t find_numbered(const std::string &prefix, uint8_t **starts, size_t *bytes, int most) {
        int32_t count = 0;
        for (nb::object found;
             count < most && !(found = column(prefix + std::to_string(count))).is_none(); count++) {
            starts[count] = start_of(found);
            bytes[count] = attribute<size_t>(found, "row_bytes");
        }
        return count;
    }

    void find_runs() {
        rows.control = es_control_at(view.data(), attribute<size_t>(layout, "run_count"),
                                     attribute<nb::list>(layout, "runs").size(), size_t(slots));
        std::vector<uint32_t> places(size_t(slots), 0);
        for (nb::handle buffer : layout.attr("runs")) {
            runs.emplace_back();
            for (nb::handle run : buffer) {
                const int slot = attribute<int>(run, "slot");
                runs.back().push_back(
                    {attribute<int64_t>(run, "row"), attribute<int64_t>(run, "count"),
                     attribute<int64_t>(run, "index"), int(runs.size()) - 1, slot,
                     places.at(size_t(slot))++, rows.control.runs + attribute<int>(run, "number")});
            }
        }
    }

    std::vector<int32_t> low, high;
};
