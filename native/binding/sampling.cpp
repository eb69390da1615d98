// Masked sampling, for arrays that envserver/actors/sampling.py has put in order.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "gil.h"

#include <stdexcept>
#include <vector>

extern "C" {
#include "sampling.h"
#include "width.h"
}

namespace nb = nanobind;

namespace {

constexpr int64_t LONG_DRAW = 1 << 18; // Choices. Past this, other threads may run meanwhile.

// The data of a C-ordered array of that type and shape, or null.
template <typename T> T *table(nb::handle object, int type, int64_t rows, int64_t columns) {
    auto *array = as_array(object);
    bool fits = PyArray_Check(array) && PyArray_EquivTypenums(PyArray_TYPE(array), type) &&
                PyArray_ISCARRAY_RO(array) && PyArray_SIZE(array) == rows * columns;
    return fits ? static_cast<T *>(PyArray_DATA(array)) : nullptr;
}

nb::object draw(nb::handle masks, nb::handle logits, const std::vector<int32_t> &nvec,
                uint64_t seed, int64_t rows, nb::handle actions, nb::handle log_probs) {
    static const es_width width = es_pick_width();
    int64_t size = 0;
    for (int32_t choices : nvec)
        if (choices < 1 || (size += choices) > INT32_MAX - 128)
            throw std::invalid_argument("a mask's size is out of range");
    std::vector<double> scratch(logits.is_none() ? 0 : size_t(size * es_draw_lanes(rows)));
    const es_draw job = {rows,
                         int32_t(size),
                         int32_t(nvec.size()),
                         nvec.data(),
                         table<uint8_t>(masks, NPY_BOOL, rows, size),
                         table<uint64_t>(masks, NPY_UINT64, rows, (size + 63) / 64),
                         table<float>(logits, NPY_FLOAT32, rows, size),
                         table<double>(logits, NPY_FLOAT64, rows, size),
                         seed,
                         scratch.data(),
                         table<int64_t>(actions, NPY_INT64, rows, int64_t(nvec.size())),
                         table<float>(log_probs, NPY_FLOAT32, rows, 1),
                         nullptr};
    if (!size || !(job.dense || job.bits) || !job.actions || !job.log_probs ||
        !(logits.is_none() || job.logits || job.wide_logits))
        throw std::invalid_argument("an array has the wrong type, size or order");

    int64_t row = 0;
    es_draw_fault fault;
    {
        WithoutGil unlocked(rows * size > LONG_DRAW);
        fault = es_sample_legal(width, &job, &row);
    }
    static const char *const faults[] = {nullptr, "empty", "spare", "nan", "infinite", "unlikely"};
    return fault ? nb::object(nb::make_tuple(faults[fault], row)) : nb::none();
}

} // namespace

NB_MODULE(sampling, module) {
    if (PyArray_ImportNumPyAPI() < 0)
        throw nb::python_error();
    module.def("draw", &draw, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
               nb::arg(), nb::arg());
}
