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

// Keeps the memory mapped for as long as it lives.
class Segment {
public:
    Segment(nb::object memory, nb::object layout) : memory(memory), layout(layout) {
        nb::object plan = layout.attr("plan");
        low = attribute<std::vector<int32_t>>(layout, "action_low");
        high = attribute<std::vector<int32_t>>(layout, "action_high");
        if (PyObject_GetBuffer(memory.ptr(), &view, PyBUF_WRITABLE))
            throw nb::python_error();
        if (size_t(view.len) < attribute<size_t>(layout, "size")) {
            PyBuffer_Release(&view);
            throw std::invalid_argument("the segment is smaller than its layout");
        }
        std::string autoreset = attribute<std::string>(plan, "autoreset");
        rows.control = static_cast<es_control *>(view.buf);
        rows.autoreset = autoreset == "same_step"   ? ES_SAME_STEP
                         : autoreset == "next_step" ? ES_NEXT_STEP
                                                    : ES_DISABLED;
        rows.seats = attribute<int32_t>(plan.attr("spec"), "seats");
        rows.notes_bytes = attribute<size_t>(plan.attr("spec"), "notes_bytes");
        rows.leaves = attribute<int32_t>(layout, "leaves");
        rows.action_dtype = dtype_named(attribute<std::string>(column("action"), "dtype"));
        rows.action_size = attribute<int32_t>(layout, "action_size");
        rows.action_low = low.empty() ? nullptr : low.data();
        rows.action_high = high.empty() ? nullptr : high.data();
        rows.mask_size = attribute<int32_t>(layout, "mask_size");
        rows.mask_words = (rows.mask_size + 63) / 64;
        for (int leaf = 0; leaf < rows.leaves; leaf++) {
            std::string name = "obs." + std::to_string(leaf);
            rows.obs_bytes[leaf] = attribute<size_t>(column(name), "row_bytes");
            point(rows.obs[leaf], name);
            point(rows.ended_obs[leaf], "ended." + name);
        }
        point(rows.action, "action");
        point(rows.reset, "reset");
        point(rows.seed, "seed");
        point(rows.reward, "reward");
        point(rows.exact_reward, "exact_reward");
        point(rows.terminated, "terminated");
        point(rows.truncated, "truncated");
        point(rows.restarted, "restarted");
        point(rows.player, "player");
        point(rows.mask_bits, "mask_bits");
        point(rows.mask, "mask");
        point(rows.last_returns, "last.returns");
        point(rows.last_lengths, "last.lengths");
        point(rows.ended_rows, "ended.rows");
        point(rows.ended_mask_bits, "ended.mask_bits");
        point(rows.ended_mask, "ended.mask");
        point(rows.ended_player, "ended.player");
        point(rows.ended_terminated, "ended.terminated");
        point(rows.ended_returns, "ended.returns");
        point(rows.ended_lengths, "ended.lengths");
        point(rows.notes, "notes");
        for (nb::handle buffer : layout.attr("runs")) {
            runs.emplace_back();
            for (nb::handle run : buffer)
                runs.back().push_back({attribute<int64_t>(run, "row"),
                                       attribute<int64_t>(run, "count"),
                                       attribute<int64_t>(run, "index")});
        }
    }
    Segment(const Segment &) = delete;
    ~Segment() { PyBuffer_Release(&view); }

    // The Column of that name, or None.
    nb::object column(const std::string &name) const {
        return layout.attr("columns").attr("get")(name);
    }

    char *start_of(nb::handle column) const {
        return static_cast<char *>(view.buf) + attribute<size_t>(column, "offset");
    }

    struct Run {
        int64_t row, count, index;
    };

    nb::object memory, layout;
    es_rows rows{};
    std::vector<std::vector<Run>> runs; // By buffer, then by slot.

private:
    template <typename T> void point(T *&pointer, const std::string &name) {
        nb::object found = column(name);
        pointer = found.is_none() ? nullptr : reinterpret_cast<T *>(start_of(found));
    }

    Py_buffer view;
    std::vector<int32_t> low, high;
};
