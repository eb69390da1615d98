// NumPy's C API, for the modules that use it.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>

inline PyArrayObject *as_array(nanobind::handle object) {
    return reinterpret_cast<PyArrayObject *>(object.ptr());
}

inline PyArray_Descr *as_dtype(nanobind::handle object) {
    return reinterpret_cast<PyArray_Descr *>(object.ptr());
}

// Whether nobody could tell it from a new array of this dtype and shape.
inline bool is_spare(PyObject *object, PyArray_Descr *dtype, int axes, const npy_intp *shape) {
    if (!object || Py_REFCNT(object) != 1 || !PyArray_CheckExact(object))
        return false;
    PyArrayObject *array = as_array(object);
    return !reinterpret_cast<PyArrayObject_fields *>(array)->weakreflist &&
           PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY | NPY_ARRAY_OWNDATA) &&
           PyArray_DESCR(array) == dtype && PyArray_NDIM(array) == axes &&
           std::equal(shape, shape + axes, PyArray_DIMS(array));
}
