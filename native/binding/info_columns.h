// One run's infos -> columns of like values, so that the trainer's work is per key and not per env.
// envserver/protocol/info_records.py describes the result.
#pragma once

#include "arrays.h"
#include "segment.h"

#include <endian.h>

#include <algorithm>
#include <cstring>

// Values are copied as they come, since an env may hand out the same dict or array every time.
class InfoColumns {
public:
    // `pack` turns any other object into bytes. `describe` encodes what is fixed about a column.
    InfoColumns(nb::object pack, nb::object describe) : pack(pack), describe(describe) {
        forget_columns();
    }

    void add(int64_t env_id, nb::handle info, bool is_final) {
        const size_t first = values.size();
        flatten(info, 0, 1);
        added.push_back({env_id, is_final, first, values.size()});
    }

    // A reset follows within the step, so the env's latest info is its final one.
    void end_episode(int64_t env_id) {
        const size_t group = std::min<size_t>(added.size(), 2 * ES_BLOCK); // Steps and resets.
        for (size_t i = added.size() - group; i < added.size(); i++)
            added[i].is_final |= added[i].env_id == env_id;
    }

    // All that was added since the last call, as a record; empty if that is nothing.
    const std::string &take() {
        record.clear();
        if (added.empty())
            return record;
        record.resize(sizeof(uint32_t));
        put_header(ARRAY_32, 0);
        std::sort(added.begin(), added.end(),
                  [](const Info &a, const Info &b) { return a.env_id < b.env_id; });
        size_t count = write_columns(false);
        count += write_columns(true);
        const uint32_t size = uint32_t(record.size() - sizeof size), big = htobe32(uint32_t(count));
        std::memcpy(&record[0], &size, sizeof size);
        std::memcpy(&record[sizeof size + 1], &big, sizeof big);
        values.clear();
        data.clear();
        added.clear();
        if (columns.size() > SPARE_COLUMNS + 2 * count) // Its keys or shapes keep changing.
            forget_columns();
        return record;
    }

private:
    static constexpr int MAX_DEPTH = 16; // A deeper dict, or one within itself, is one object.
    static constexpr size_t SPARE_COLUMNS = 64;
    enum Marker : uint8_t { NO = 0xc2, YES = 0xc3, BIN_32 = 0xc6, ARRAY_32 = 0xdd }; // Of msgpack.
    enum Form { DICT, NUMBER, SCALAR, ARRAY, OBJECT };

    struct Key {
        nb::object path;             // A tuple of this key and those around it, outermost first.
        nb::dict children;           // Each key within it -> its position in `keys`.
        std::vector<size_t> columns; // One for each type that its values have.
    };
    struct Column {
        std::string description;
        Form form;
        nb::object dtype;
        std::vector<npy_intp> shape;
        std::vector<int64_t> ids; // These two are filled by write_columns.
        std::vector<size_t> values;
    };
    struct Value {
        size_t column, offset, size; // Its bytes are in `data`.
    };
    struct Info {
        int64_t env_id;
        bool is_final;
        size_t first, end; // A range of `values`.
    };

    void forget_columns() {
        keys.assign(1, {nb::tuple(), nb::dict(), {}});
        columns.clear();
    }

    void flatten(nb::handle info, size_t outer, int depth) {
        if (!PyDict_CheckExact(info.ptr())) { // A subclass may have an order of its own.
            for (nb::handle item : info.attr("items")())
                add_value(find_key(outer, item[0]), item[1], depth);
            return;
        }
        PyObject *key, *value;
        for (Py_ssize_t at = 0; PyDict_Next(info.ptr(), &at, &key, &value);) {
            nb::object held = nb::borrow(value);
            add_value(find_key(outer, nb::borrow(key)), held, depth);
        }
    }

    size_t find_key(size_t outer, nb::object key) {
        if (PyObject *known = PyDict_GetItemWithError(keys[outer].children.ptr(), key.ptr()))
            return PyLong_AsSize_t(known);
        if (PyErr_Occurred())
            throw nb::python_error();
        keys[outer].children[key] = keys.size();
        keys.push_back({keys[outer].path + nb::make_tuple(key), nb::dict(), {}});
        return keys.size() - 1;
    }

    void add_value(size_t key, nb::object value, int depth) {
        PyObject *object = value.ptr();
        if (PyFloat_CheckExact(object))
            return add_number(key, NPY_FLOAT64, PyFloat_AS_DOUBLE(object));
        if (PyBool_Check(object))
            return add_number(key, NPY_BOOL, npy_bool(object == Py_True));
        if (PyLong_CheckExact(object)) {
            int overflow;
            const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
            if (!overflow)
                return add_number(key, NPY_INT64, number);
        } else if (PyArray_CheckExact(object) && is_plain(as_array(value))) {
            nb::object dense = owned(PyArray_FROM_OF(object, NPY_ARRAY_C_CONTIGUOUS));
            PyArrayObject *array = as_array(dense);
            nb::handle dtype(reinterpret_cast<PyObject *>(PyArray_DESCR(array)));
            return store(find_column(key, ARRAY, dtype, PyArray_DIMS(array), PyArray_NDIM(array)),
                         PyArray_DATA(array), size_t(PyArray_NBYTES(array)));
        } else if (PyArray_IsScalar(object, Number) && !PyArray_IsScalar(object, Timedelta)) {
            nb::object dtype = owned(reinterpret_cast<PyObject *>(PyArray_DescrFromScalar(object)));
            npy_clongdouble widest;
            PyArray_ScalarAsCtype(object, &widest);
            return store(find_column(key, SCALAR, dtype), &widest,
                         size_t(PyDataType_ELSIZE(as_dtype(dtype))));
        } else if (PyDict_Check(object) && depth < MAX_DEPTH) {
            store(find_column(key, DICT, nb::none()), "", 0);
            return flatten(value, key, depth + 1);
        }
        auto packed = nb::cast<nb::bytes>(pack(value));
        store(find_column(key, OBJECT, nb::none()), packed.c_str(), packed.size());
    }

    static bool is_plain(PyArrayObject *array) {
        return (PyArray_ISNUMBER(array) || PyArray_ISSTRING(array)) && PyArray_ITEMSIZE(array);
    }

    template <typename Number> void add_number(size_t key, int type, Number number) {
        nb::object dtype = owned(reinterpret_cast<PyObject *>(PyArray_DescrFromType(type)));
        store(find_column(key, NUMBER, dtype), &number, sizeof number);
    }

    size_t find_column(size_t key, Form form, nb::handle dtype, const npy_intp *shape = nullptr,
                       int axes = 0) {
        for (size_t number : keys[key].columns) {
            const Column &column = columns[number];
            if (column.form == form &&
                std::equal(column.shape.begin(), column.shape.end(), shape, shape + axes) &&
                (column.dtype.is(dtype) || column.dtype.equal(dtype)))
                return number;
        }
        static const char *const forms[] = {"dict", "number", "scalar", "array", "object"};
        const std::vector<npy_intp> lengths(shape, shape + axes);
        auto text = nb::cast<nb::bytes>(describe(keys[key].path, forms[form], dtype, lengths));
        keys[key].columns.push_back(columns.size());
        columns.push_back({{text.c_str(), text.size()}, form, nb::borrow(dtype), lengths, {}, {}});
        return columns.size() - 1;
    }

    void store(size_t column, const void *bytes, size_t size) {
        values.push_back({column, data.size(), size});
        data.append(static_cast<const char *>(bytes), size);
    }

    // Columns come in the order in which the envs, lowest id first, name them. Returns their count.
    size_t write_columns(bool is_final) {
        std::vector<Column *> used;
        for (const Info &info : added)
            for (size_t i = info.first; info.is_final == is_final && i < info.end; i++) {
                Column &column = columns[values[i].column];
                if (column.ids.empty())
                    used.push_back(&column);
                column.ids.push_back(info.env_id);
                column.values.push_back(i);
            }
        for (Column *column : used) {
            write_entries(*column, is_final);
            column->ids.clear();
            column->values.clear();
        }
        return used.size();
    }

    // An Entries is a msgpack array of its eight fields.
    void write_entries(const Column &column, bool is_final) {
        const size_t count = column.ids.size();
        const bool objects = column.form == OBJECT;
        put_header(ARRAY_32, 8);
        record += column.description;
        record += char(is_final ? YES : NO);
        put_header(BIN_32, count * sizeof(int64_t));
        record.append(reinterpret_cast<const char *>(column.ids.data()), count * sizeof(int64_t));
        put_header(BIN_32, objects ? 0 : count * values[column.values[0]].size);
        if (objects)
            put_header(ARRAY_32, count);
        for (size_t i : column.values) {
            if (objects)
                put_header(BIN_32, values[i].size);
            record.append(data, values[i].offset, values[i].size);
        }
        if (!objects)
            put_header(ARRAY_32, 0);
        if (record.size() > UINT32_MAX)
            throw std::length_error(
                "one step's infos exceed 4 GiB in one worker; make them smaller");
    }

    void put_header(Marker marker, size_t length) {
        const uint32_t big = htobe32(uint32_t(length));
        record += char(marker);
        record.append(reinterpret_cast<const char *>(&big), sizeof big);
    }

    nb::object pack, describe;
    std::vector<Key> keys; // The first stands for the info itself.
    std::vector<Column> columns;
    std::vector<Value> values;
    std::string data, record;
    std::vector<Info> added;
};
