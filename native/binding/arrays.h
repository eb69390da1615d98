// NumPy's C API, for the modules that use it.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

inline PyArrayObject *as_array(nanobind::handle object) {
    return reinterpret_cast<PyArrayObject *>(object.ptr());
}

inline PyArray_Descr *as_dtype(nanobind::handle object) {
    return reinterpret_cast<PyArray_Descr *>(object.ptr());
}
