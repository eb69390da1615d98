// An es_driver over Gymnasium envs. What every step needs is here; the rest is left to a
// PythonEnvs, in envserver/worker/hosts/gymnasium/envs.py. One that is a WholeRuns, for other kinds
// of Python env, does its own stepping.
#include "arrays.h"
#include "segment.h"

#include <numpy/arrayscalars.h>

#include <cmath>

#include "info_columns.h"

namespace {

// One array of an observation.
struct Leaf {
    explicit Leaf(nb::handle leaf)
        : source(nb::borrow(leaf)), path(leaf.attr("path")), dtype(leaf.attr("dtype")),
          shape(attribute<std::vector<npy_intp>>(leaf, "shape")),
          is_int64(shape.empty() && as_dtype(dtype)->type_num == NPY_INT64) {}

    void store(nb::handle obs, uint8_t *row, size_t bytes) const {
        nb::object part = nb::borrow(obs);
        for (nb::handle key : path)
            part = part ? nb::steal(PyObject_GetItem(part.ptr(), key.ptr())) : part;
        if (part && store_if_plain(part, row, bytes))
            return;
        PyErr_Clear();
        if (!store_if_plain(source.attr("fit")(obs), row, bytes))
            throw std::logic_error("an observation was not converted");
    }

    bool store_if_plain(nb::object part, uint8_t *row, size_t bytes) const {
        if (is_int64 && (PyLong_Check(part.ptr()) || PyArray_IsScalar(part.ptr(), Int64))) {
            int64_t value = PyLong_AsLongLong(part.ptr());
            std::memcpy(row, &value, sizeof value);
            return !(value == -1 && PyErr_Occurred());
        }
        PyArrayObject *array = as_array(part);
        if (!PyArray_CheckExact(array) || size_t(PyArray_NDIM(array)) != shape.size() ||
            !std::equal(shape.begin(), shape.end(), PyArray_DIMS(array)))
            return false;
        bool same = PyArray_EquivTypes(PyArray_DESCR(array), as_dtype(dtype));
        if (!same && !(PyArray_ISFLOAT(array) && PyDataType_ISFLOAT(as_dtype(dtype))))
            return false;
        if (!same || !PyArray_IS_C_CONTIGUOUS(array))
            part = owned(PyArray_CastToType(array, as_dtype(dtype.inc_ref()), 0));
        std::memcpy(row, PyArray_DATA(as_array(part)), bytes);
        return true;
    }

    nb::object source;
    nb::tuple path;
    nb::object dtype;
    std::vector<npy_intp> shape;
    bool is_int64;
};

class PythonDriver {
public:
    PythonDriver(nb::object owner)
        : owner(owner), envs(owner.attr("envs")), masks(owner.attr("masks")),
          saved(owner.attr("saved")), keep_mask(owner.attr("keep_mask")),
          action_dtype(owner.attr("action_dtype")), objects(owner.attr("objects")),
          encodes_actions(attribute<bool>(owner, "encodes_actions")),
          step_name(owned(PyUnicode_InternFromString("step"))),
          reset_name(owned(PyUnicode_InternFromString("reset"))),
          infos(nb::cast<InfoColumns &>(owner.attr("infos"))),
          action_shape(attribute<std::vector<npy_intp>>(owner, "action_shape")) {
        for (nb::handle leaf : owner.attr("leaves"))
            leaves.emplace_back(leaf);
        action_shape.insert(action_shape.begin(), 0);
        driver.self = this;
        driver.init = hook<&PythonDriver::init>;
        driver.begin = hook<&PythonDriver::begin>;
        driver.end = hook<&PythonDriver::end>;
        driver.step = hook<&PythonDriver::step>;
        driver.reset = hook<&PythonDriver::reset>;
        driver.close = [](void *self, es_run *run) { hook<&PythonDriver::close>(self, run); };
        driver.mask = [](void *self, es_group *group, int lane, uint64_t *bits) {
            hook<&PythonDriver::mask>(self, group, lane, bits);
        };
        if (attribute<bool>(owner, "steps_whole_runs")) {
            driver.init = hook<&PythonDriver::init_run>;
            driver.step_run = hook<&PythonDriver::step_run>;
            driver.reset_run = hook<&PythonDriver::reset_run>;
            driver.mask = nullptr;
        } else if (attribute<bool>(owner, "trusted")) {
            driver.load = hook<&PythonDriver::load>;
            driver.save = [](void *self, es_group *group, int lane, void *out) {
                size_t size = 0;
                hook<&PythonDriver::save>(self, group, lane, out, &size);
                return size;
            };
        }
    }

    // Writes one env's observation. The run that has it must be the one that is being driven.
    void show(int64_t id, nb::handle obs) { store(obs, (env_id = id) + row_of_id_0); }

    es_driver driver{};

private:
    // The runner is C and calls without the GIL, so each hook takes it and lets nothing escape.
    template <auto method, typename... Arguments>
    static const char *hook(void *opaque, Arguments... arguments) {
        auto &self = *static_cast<PythonDriver *>(opaque);
        nb::gil_scoped_acquire locked;
        try {
            try {
                (self.*method)(arguments...);
                return nullptr;
            } catch (const nb::python_error &error) {
                self.message =
                    nb::cast<std::string>(self.owner.attr("explain")(self.env_id, error.value()));
            }
        } catch (const std::exception &error) {
            self.message = error.what();
        }
        return self.message.c_str();
    }

    void init(const es_rows *all, es_run *run) {
        rows = all;
        for (env_id = run->index; env_id < run->index + run->count; env_id++)
            owner.attr("make")(env_id, run->replaces);
    }

    void init_run(const es_rows *all, es_run *run) {
        rows = all;
        const es_moves &moves = run->moves;
        const npy_intp envs = run->count / rows->agents;
        auto view = [](void *data, npy_intp size, int type) {
            return owned(PyArray_SimpleNewFromData(1, &size, type, data));
        };
        owner.attr("add_run")(run->index, run->row, run->replaces,
                              view(moves.reward, run->count * rows->seats, NPY_FLOAT32),
                              view(moves.terminated, run->count, NPY_BOOL),
                              view(moves.truncated, run->count, NPY_BOOL),
                              view(moves.idle, envs, NPY_BOOL), view(moves.reset, envs, NPY_UINT8));
    }

    void step_run(es_run *run) { owner.attr("step_run")(nb::find(this), run->index); }

    void reset_run(es_run *run) { owner.attr("reset_run")(nb::find(this), run->index, stepping); }

    void close(es_run *run) {
        for (int64_t i = 0; i < run->count; run->closed = ++i)
            owner.attr("close")(run->index + i);
    }

    void begin(es_run *run, es_op op) {
        stepping = op == ES_STEP;
        row_of_id_0 = run->row - run->index;
        if (run->flagged &&
            std::all_of(rows->reset, rows->reset + attribute<int64_t>(owner, "num_envs"),
                        [](uint8_t flag) { return flag == ES_RESEED; }))
            owner.attr("seed_globals")(rows->seed[run->row], env_id = run->index);
    }

    void end(es_run *run) {
        uint32_t size;
        size_t room = std::min<size_t>(size_t(run->count) * rows->packed_infos_bytes, UINT32_MAX);
        if (!room)
            return;
        nb::bytes more;
        if (driver.step_run || !objects.is_none())
            more = nb::cast<nb::bytes>(owner.attr("finish")(run->index, run->count));
        std::string_view record = infos.take();
        std::string joined;
        if (more.is_valid() && more.size())
            record = joined.append(record).append(more.c_str(), more.size());
        nb::bytes pointer;
        if (record.size() > room - sizeof size) {
            nb::bytes whole(record.data(), record.size());
            pointer = nb::cast<nb::bytes>(owner.attr("spill")(run->index, run->count, whole));
            record = {pointer.c_str(), pointer.size()};
        }
        size = uint32_t(record.size());
        uint8_t *area = rows->packed_infos + size_t(run->row) * rows->packed_infos_bytes;
        std::memcpy(area, &size, sizeof size);
        std::memcpy(area + sizeof size, record.data(), size);
    }

    // The group's actions in an array of their own, so that an env may keep or change its row.
    nb::object copy_actions(const es_group *group, const es_turn *turn) {
        int type = rows->action_low                   ? NPY_INT32
                   : rows->action_dtype == ES_FLOAT64 ? NPY_FLOAT64
                                                      : NPY_FLOAT32;
        action_shape[0] = group->count;
        nb::object view = owned(PyArray_SimpleNewFromData(
            int(action_shape.size()), action_shape.data(), type, const_cast<void *>(turn->action)));
        return owned(PyArray_CastToType(as_array(view), as_dtype(action_dtype.inc_ref()), 0));
    }

    void step(es_group *group, es_turn *turn) {
        nb::object actions = copy_actions(group, turn);
        ES_EACH_LANE (lane, es_all_lanes(group->count) & ~turn->idle) {
            const int64_t row = group->row + int64_t(lane);
            nb::int_ id(env_id = group->index + int64_t(lane));
            nb::object env = envs[id];
            nb::object action = owned(PySequence_GetItem(actions.ptr(), Py_ssize_t(lane)));
            if (encodes_actions)
                action = owner.attr("decode_action")(id, action);
            nb::object result =
                owned(PyObject_CallMethodOneArg(env.ptr(), step_name.ptr(), action.ptr()));
            double reward;
            if (!is_plain(result, &reward)) {
                result = owner.attr("fit_step")(result);
                reward = nb::cast<double>(result[1]);
            }
            PyObject **items = PySequence_Fast_ITEMS(result.ptr());
            store(items[0], row);
            turn->reward[lane] = float(rows->exact_reward[row] = reward);
            turn->terminated[lane] = is_true(items[2]);
            turn->truncated[lane] = is_true(items[3]);
            keep_info(items[4]);
        }
    }

    void keep_info(nb::handle info) {
        if (rows->mask_bits)
            keep_mask(env_id, info);
        if (PyDict_GET_SIZE(info.ptr()))
            infos.add(env_id, info, false);
    }

    static bool is_true(PyObject *flag) {
        return flag == Py_True || (PyArray_IsScalar(flag, Bool) && PyArrayScalar_VAL(flag, Bool));
    }

    static bool is_flag(PyObject *flag) {
        return PyBool_Check(flag) || PyArray_IsScalar(flag, Bool);
    }

    // Whether a step's result can be read as it is.
    static bool is_plain(nb::handle result, double *reward) {
        if (!PyTuple_Check(result.ptr()) || PyTuple_GET_SIZE(result.ptr()) != 5)
            return false;
        PyObject **items = PySequence_Fast_ITEMS(result.ptr()), *number = items[1];
        if (!(PyFloat_Check(number) || PyLong_Check(number) || PyArray_IsScalar(number, Floating) ||
              PyArray_IsScalar(number, Integer)))
            return false;
        if ((*reward = PyFloat_AsDouble(number)) == -1 && PyErr_Occurred())
            throw nb::python_error();
        return !std::isnan(*reward) && is_flag(items[2]) && is_flag(items[3]) &&
               PyDict_Check(items[4]);
    }

    void reset(es_group *group, int lane, const uint64_t *seed) {
        env_id = group->index + lane;
        nb::object result;
        if (stepping) { // An autoreset, which passes no arguments.
            infos.end_episode(env_id);
            if (!objects.is_none())
                objects.attr("end_episode")(env_id);
            nb::object env = envs[nb::int_(env_id)];
            result = owned(PyObject_CallMethodNoArgs(env.ptr(), reset_name.ptr()));
        } else {
            result = owner.attr("reset")(env_id, seed ? nb::cast(*seed) : nb::none());
        }
        if (!PyTuple_Check(result.ptr()) || PyTuple_GET_SIZE(result.ptr()) != 2 ||
            !PyDict_Check(PyTuple_GET_ITEM(result.ptr(), 1)))
            result = owner.attr("fit_reset")(result);
        store(PyTuple_GET_ITEM(result.ptr(), 0), group->row + lane);
        keep_info(PyTuple_GET_ITEM(result.ptr(), 1));
    }

    void store(nb::handle obs, int64_t row) const {
        for (size_t i = 0; i < leaves.size(); i++)
            leaves[i].store(obs, rows->obs[i] + size_t(row) * rows->obs_bytes[i],
                            rows->obs_bytes[i]);
        if (!objects.is_none())
            objects.attr("keep")(env_id, obs);
    }

    void mask(es_group *group, int lane, uint64_t *bits) {
        auto packed = nb::cast<nb::bytes>(masks[nb::int_(group->index + lane)]);
        std::memcpy(bits, packed.c_str(), std::min(packed.size(), size_t(rows->mask_words) * 8));
    }

    void save(es_group *group, int lane, void *out, size_t *size) {
        auto entry = nb::cast<nb::bytes>(saved[nb::int_(env_id = group->index + lane)]);
        *size = entry.size();
        if (out)
            std::memcpy(out, entry.c_str(), *size);
    }

    void load(es_group *group, int lane, const void *in, size_t size) {
        owner.attr("load")(env_id = group->index + lane, nb::bytes(in, size));
    }

    nb::object owner, envs, masks, saved, keep_mask, action_dtype, objects;
    bool encodes_actions;
    nb::object step_name, reset_name;
    InfoColumns &infos;                 // The owner's.
    std::vector<npy_intp> action_shape; // Of a whole group's.
    std::vector<Leaf> leaves;
    const es_rows *rows = nullptr;
    bool stepping = false;
    int64_t row_of_id_0 = 0; // As it would be, if the current run reached that far.
    int64_t env_id = 0;      // The env that is running, for error messages.
    std::string message;
};

} // namespace

NB_MODULE(python_driver, module) {
    if (PyArray_ImportNumPyAPI() < 0)
        throw nb::python_error();
    nb::set_leak_warnings(false);
    nb::class_<InfoColumns>(module, "InfoColumns")
        .def(nb::init<nb::object, nb::object>())
        .def("add", &InfoColumns::add, nb::arg(), nb::arg(), nb::arg() = false)
        .def("take", [](InfoColumns &self) {
            const std::string &record = self.take();
            return nb::bytes(record.data(), record.size());
        });
    nb::class_<PythonDriver>(module, "PythonDriver")
        .def(nb::init<nb::object>())
        .def("show", &PythonDriver::show, nb::arg(), nb::arg().none())
        .def_prop_ro("capsule", [](PythonDriver &d) { return nb::capsule(&d.driver); });
}
