// One run's infos -> columns of like values, so that Python's work is per key and not per env.
// Include it after NumPy's headers. envserver/protocol/info_records.py describes the result.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>

inline nb::object owned(PyObject *made) {
    if (!made)
        throw nb::python_error();
    return nb::steal(made);
}

inline PyArrayObject *as_array(nb::handle object) {
    return reinterpret_cast<PyArrayObject *>(object.ptr());
}

inline PyArray_Descr *as_dtype(nb::handle object) {
    return reinterpret_cast<PyArray_Descr *>(object.ptr());
}

// Values are copied as they come, since an env may hand out the same dict or array every time.
class InfoColumns {
public:
    // `pack` turns any other object into bytes. `make_column` gets the fields of an Entries.
    InfoColumns(nb::object pack, nb::object make_column) : pack(pack), make_column(make_column) {
        clear();
    }

    void add(int64_t env_id, nb::handle info) {
        const size_t first = values.size();
        flatten(info, 0, 1);
        current[env_id] = {first, values.size()};
    }

    // A reset follows within the step, so the env's latest info is its final one.
    void end_episode(int64_t env_id) {
        if (auto entry = current.extract(env_id))
            final.insert(std::move(entry));
    }

    bool empty() const { return current.empty() && final.empty(); }

    // All that was added since the last call.
    nb::list take() {
        nb::list taken;
        gather(current, false, taken);
        gather(final, true, taken);
        clear();
        return taken;
    }

private:
    static constexpr int MAX_DEPTH = 16; // A deeper dict, or one within itself, is one object.
    enum Form { DICT, NUMBER, SCALAR, ARRAY, OBJECT };

    struct Key {
        nb::object path;             // A tuple of this key and those around it, outermost first.
        nb::dict children;           // Each key within it -> its position in `keys`.
        std::vector<size_t> columns; // One for each type that its values have.
    };
    struct Column {
        size_t key;
        Form form;
        nb::object dtype;
        std::vector<npy_intp> shape;
        std::vector<int64_t> ids; // These two are filled by gather.
        std::vector<size_t> values;
    };
    struct Value {
        size_t column, offset, size; // Its bytes are in `data`.
    };
    using ValuesByEnv = std::map<int64_t, std::pair<size_t, size_t>>; // A range of `values`.

    void clear() {
        keys.assign(1, {nb::tuple(), nb::dict(), {}});
        columns.clear();
        values.clear();
        data.clear();
        current.clear();
        final.clear();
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
        keys[key].columns.push_back(columns.size());
        columns.push_back({key, form, nb::borrow(dtype), {shape, shape + axes}, {}, {}});
        return columns.size() - 1;
    }

    void store(size_t column, const void *bytes, size_t size) {
        values.push_back({column, data.size(), size});
        data.append(static_cast<const char *>(bytes), size);
    }

    // Columns come in the order in which the envs, lowest id first, name them.
    void gather(const ValuesByEnv &by_env, bool is_final, nb::list &taken) {
        std::vector<Column *> used;
        for (const auto &[env_id, range] : by_env)
            for (size_t i = range.first; i < range.second; i++) {
                Column &column = columns[values[i].column];
                if (column.ids.empty())
                    used.push_back(&column);
                column.ids.push_back(env_id);
                column.values.push_back(i);
            }
        for (Column *column : used) {
            taken.append(finish(*column, is_final));
            column->ids.clear();
            column->values.clear();
        }
    }

    nb::object finish(const Column &column, bool is_final) const {
        static const char *const forms[] = {"dict", "number", "scalar", "array", "object"};
        std::string rows;
        nb::list objects, shape;
        for (size_t i : column.values)
            if (column.form == OBJECT)
                objects.append(nb::bytes(data.data() + values[i].offset, values[i].size));
            else
                rows.append(data, values[i].offset, values[i].size);
        for (npy_intp length : column.shape)
            shape.append(length);
        return make_column(is_final, keys[column.key].path,
                           nb::bytes(column.ids.data(), column.ids.size() * sizeof(int64_t)),
                           forms[column.form], column.dtype, nb::tuple(shape),
                           nb::bytes(rows.data(), rows.size()), nb::tuple(objects));
    }

    nb::object pack, make_column;
    std::vector<Key> keys; // The first stands for the info itself.
    std::vector<Column> columns;
    std::vector<Value> values;
    std::string data;
    ValuesByEnv current, final;
};
