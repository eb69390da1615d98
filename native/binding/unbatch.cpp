// Batched arrays -> the object for each env that Gymnasium's and SB3's interfaces ask for.
//
// Making and freeing those objects takes longer than stepping a fast env. So, as CPython's zip does
// with its tuples, an object that nobody else refers to any more is filled in and handed out again.
// A loop still holds the last step's results while it takes the next, so two steps' are kept.
#include "arrays.h"
#include "segment.h"

#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstring>

namespace {

nb::object vector_of(nb::handle values, int type, npy_intp count) {
    nb::object array = owned(PyArray_FROMANY(values.ptr(), type, 1, 1, NPY_ARRAY_IN_ARRAY));
    if (PyArray_DIM(as_array(array), 0) != count)
        throw std::invalid_argument("an array has the wrong number of rows");
    return array;
}

class RowSpreader {
public:
    // An object array of `count` Nones, with a copy of each row of `batch` at its place.
    nb::object spread(nb::handle batch, nb::handle places, npy_intp count) {
        const nb::object rows = owned(PyArray_FROM_OF(batch.ptr(), NPY_ARRAY_IN_ARRAY));
        PyArrayObject *from = as_array(rows);
        if (PyArray_NDIM(from) < 1 || !PyArray_ISNUMBER(from))
            throw std::invalid_argument("a batch must be an array of numbers");
        const npy_intp given = PyArray_DIM(from, 0);
        const nb::object at = vector_of(places, NPY_INTP, given);
        const auto *place = static_cast<const npy_intp *>(PyArray_DATA(as_array(at)));
        nb::object all = blank(count);
        auto **slots = static_cast<PyObject **>(PyArray_DATA(as_array(all)));
        for (npy_intp i = 0; i < given; i++) {
            if (place[i] < 0 || place[i] >= count)
                throw std::out_of_range("a row's place is outside the array");
            nb::object row = row_like(from);
            const size_t bytes = size_t(PyArray_NBYTES(as_array(row)));
            std::memcpy(PyArray_DATA(as_array(row)), PyArray_BYTES(from) + size_t(i) * bytes,
                        bytes);
            Py_SETREF(slots[place[i]], row.release().ptr());
        }
        spare_rows.resize(std::min(spare_rows.size(), size_t(count)));
        return all;
    }

private:
    nb::object blank(npy_intp count) {
        nb::object &kept = recent[turn ^= 1];
        if (!is_spare(kept.ptr(), as_dtype(objects), 1, &count))
            return kept = owned(PyArray_Empty(1, &count, PyArray_DescrFromType(NPY_OBJECT), 0));
        auto **slots = static_cast<PyObject **>(PyArray_DATA(as_array(kept)));
        for (npy_intp i = 0; i < count; i++)
            if (slots[i] != Py_None)
                spare_rows.push_back(nb::steal(std::exchange(slots[i], Py_NewRef(Py_None))));
        return kept;
    }

    nb::object row_like(PyArrayObject *batch) {
        PyArray_Descr *dtype = PyArray_DESCR(batch);
        const int axes = PyArray_NDIM(batch) - 1;
        while (!spare_rows.empty()) {
            nb::object row = std::move(spare_rows.back());
            spare_rows.pop_back();
            if (is_spare(row.ptr(), dtype, axes, PyArray_DIMS(batch) + 1))
                return row;
        }
        Py_INCREF(dtype);
        return owned(PyArray_Empty(axes, PyArray_DIMS(batch) + 1, dtype, 0));
    }

    const nb::object objects = nb::steal(reinterpret_cast<PyObject *>( //
        PyArray_DescrFromType(NPY_OBJECT)));
    nb::object recent[2];
    int turn = 0;
    std::vector<nb::object> spare_rows;
};

class DictMaker {
public:
    // A key, a sequence with a value for each row, and which rows have the key, or None for all.
    using Column = std::tuple<nb::object, nb::object, nb::object>;

    nb::object make(std::vector<Column> columns, npy_intp count) {
        std::vector<Source> sources;
        for (auto &[key, values, present] : columns) {
            const npy_bool *marks = nullptr;
            if (!present.is_none()) {
                present = vector_of(present, NPY_BOOL, count);
                marks = static_cast<const npy_bool *>(PyArray_DATA(as_array(present)));
            }
            sources.push_back({key.ptr(), values.ptr(), marks});
        }
        nb::object all = owned(PyList_New(count));
        std::vector<nb::object> dicts = std::move(recent[turn ^= 1]);
        dicts.resize(size_t(count));
        for (npy_intp row = 0; row < count; row++) {
            prefetch(dicts, size_t(row));
            nb::object &dict = dicts[size_t(row)];
            if (!dict || Py_REFCNT(dict.ptr()) != 1 || !fill(dict.ptr(), sources, row, true))
                fill((dict = owned(PyDict_New())).ptr(), sources, row, false);
            PyList_SET_ITEM(all.ptr(), row, dict.inc_ref().ptr());
        }
        recent[turn] = std::move(dicts);
        return all;
    }

private:
    struct Source {
        PyObject *key, *values;
        const npy_bool *marks;
    };

    // Thousands of dicts lie all over the heap, and each has its entries elsewhere.
    static void prefetch(const std::vector<nb::object> &dicts, size_t row) {
        if (row + 24 >= dicts.size() || !dicts[row + 12])
            return;
        __builtin_prefetch(dicts[row + 24].ptr());
        auto *keys = reinterpret_cast<const char *>(
            reinterpret_cast<PyDictObject *>(dicts[row + 12].ptr())->ma_keys);
        __builtin_prefetch(keys);
        __builtin_prefetch(keys + 64);
    }

    // A used dict must have just the keys that the row needs, in their order.
    static bool fill(PyObject *dict, const std::vector<Source> &sources, npy_intp row, bool used) {
        Py_ssize_t position = 0, keys = 0;
        for (const Source &source : sources) {
            if (source.marks && !source.marks[row])
                continue;
            PyObject *key, *old = nullptr;
            if (used && !(PyDict_Next(dict, &position, &key, &old) && key == source.key))
                return false;
            const nb::object value = owned(PySequence_GetItem(source.values, row));
            if (value.ptr() != old && PyDict_SetItem(dict, source.key, value.ptr()))
                throw nb::python_error();
            keys++;
        }
        return PyDict_GET_SIZE(dict) == keys;
    }

    std::vector<nb::object> recent[2];
    int turn = 0;
};

} // namespace

NB_MODULE(unbatch, module) {
    if (PyArray_ImportNumPyAPI() < 0)
        throw nb::python_error();
    nb::set_leak_warnings(false);
    nb::class_<RowSpreader>(module, "RowSpreader")
        .def(nb::init<>())
        .def("spread", &RowSpreader::spread);
    nb::class_<DictMaker>(module, "DictMaker").def(nb::init<>()).def("make", &DictMaker::make);
}
