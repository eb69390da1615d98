// Loads an env's shared library, and reads its declarations out as plain Python values.
#include "segment.h"

#include <dlfcn.h>

#include <cstring>
#include <deque>

extern "C" {
#include "guard.h"
#include "library.h"
}

namespace {

nb::object text(const char *chars) {
    return nb::steal(
        PyUnicode_DecodeUTF8(chars ? chars : "", chars ? Py_ssize_t(strlen(chars)) : 0, "replace"));
}

[[noreturn]] void refuse(const std::string &why) {
    PyErr_Format(PyExc_ValueError, "%s", why.c_str());
    throw nb::python_error();
}

const char *dtype_name(es_dtype dtype) {
    if (unsigned(dtype) > ES_BOOL)
        refuse("a dtype is not one of es_dtype's");
    return DTYPE_NAMES[dtype];
}

template <typename T> std::vector<T> listed(const T *values, int64_t count) {
    return values && count > 0 ? std::vector<T>(values, values + count) : std::vector<T>();
}

template <typename Bounded>
void describe_bounds(nb::dict &out, const Bounded &field, int64_t size) {
    out["low"] = field.low;
    out["high"] = field.high;
    out["lows"] = listed(field.lows, size);
    out["highs"] = listed(field.highs, size);
}

nb::list describe_fields(const es_field *fields) {
    nb::list all;
    for (const es_field *field = fields; field < fields + ES_MAX_FIELDS && field->name; field++) {
        std::vector<int32_t> shape;
        int64_t size = 1;
        for (int axis = 0; axis < ES_MAX_DIMS && field->shape[axis]; axis++) {
            shape.push_back(field->shape[axis]);
            if (shape.back() < 0 || (size *= shape.back()) > INT32_MAX)
                refuse(std::string("the shape of ") + field->name + " is negative or too large");
        }
        nb::dict out;
        out["name"] = text(field->name);
        out["dtype"] = dtype_name(field->dtype);
        out["shape"] = shape;
        out["read_only"] = field->read_only;
        out["step_only"] = field->step_only;
        describe_bounds(out, *field, size);
        all.append(out);
    }
    return all;
}

class Library {
public:
    explicit Library(const std::string &path) {
        void *handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); // For the life of the process.
        if (!handle)
            refuse(std::string("it could not be loaded: ") + dlerror());
        auto *theirs = static_cast<const es_definition *>(dlsym(handle, "envserver_definition"));
        if (!theirs)
            refuse("it exports no env; end its source with ES_EXPORT(...)");
        if (theirs->abi_version != ES_ABI_VERSION)
            refuse("it was built for ABI version " + std::to_string(theirs->abi_version) +
                   " and this envserver has version " + std::to_string(ES_ABI_VERSION) +
                   "; rebuild it with `envserver build`");
        if (theirs->spec_offset > offsetof(es_definition, spec) ||
            theirs->spec_size > sizeof(es_spec))
            refuse("it was built with a later envserver; upgrade this one, or rebuild it with "
                   "`envserver build`");
        // What an earlier envserver.h lacked stays zero.
        std::memcpy(&whole, theirs, theirs->spec_offset);
        std::memcpy(&whole.spec, reinterpret_cast<const char *>(theirs) + theirs->spec_offset,
                    theirs->spec_size);
        library.definition = definition;
    }

    Library(const Library &) = delete;
    ~Library() {
        if (definition->teardown && library.shared)
            definition->teardown(library.shared);
        std::free(library.old_state);
        std::free(library.actions);
    }

    nb::list options() const {
        static const char *const kinds[] = {"number", "integer", "string", "arrays"};
        nb::list all;
        for (int i = 0; i < ES_MAX_OPTIONS && definition->options[i].name; i++) {
            const es_option &option = definition->options[i];
            nb::dict out;
            out["name"] = text(option.name);
            out["kind"] = kinds[option.kind & 3];
            out["number"] = option.number;
            out["min"] = option.min;
            out["max"] = option.max;
            out["text"] = text(option.text);
            out["dtype"] = dtype_name(option.dtype);
            out["help"] = text(option.help);
            all.append(out);
        }
        return all;
    }

    // `values` has one entry per option: a float, a str, or a list of protocol Arrays.
    nb::dict setup(nb::list values) {
        kept = values;
        for (size_t i = 0; i < values.size() && i < ES_MAX_OPTIONS; i++)
            library.options[i] = convert(values[i]);
        if (const char *error = es_library_setup(&library))
            refuse(error);
        driver = es_library_driver(&library);
        const es_spec &spec = library.spec;
        nb::dict out, actions;
        actions["n"] = spec.actions.n;
        actions["size"] = spec.actions.size;
        actions["nvec"] = listed(spec.actions.nvec, spec.actions.size);
        describe_bounds(actions, spec.actions, spec.actions.size);
        nb::list tables, log;
        for (int i = 0; i < ES_MAX_FIELDS && spec.tables[i].name; i++)
            tables.append(text(spec.tables[i].name));
        for (int i = 0; i < ES_MAX_FIELDS && spec.log[i]; i++)
            log.append(text(spec.log[i]));
        out["obs"] = describe_fields(spec.obs);
        out["values"] = describe_fields(spec.values);
        out["info"] = describe_fields(spec.info);
        out["frame_stack"] = spec.frame_stack;
        out["exact_rewards"] = spec.exact_rewards;
        out["plain_seeds"] = spec.plain_seeds;
        out["keeps_score"] = spec.keeps_score;
        out["actions"] = actions;
        out["tables"] = tables;
        out["log"] = log;
        out["seats"] = spec.seats;
        out["agents"] = spec.agents;
        out["max_episode_steps"] = spec.max_episode_steps;
        out["state_size"] = driver.state_size;
        out["render_shape"] = nb::make_tuple(spec.render_height, spec.render_width);
        out["has_mask"] = bool(driver.mask);
        out["has_get"] = bool(driver.get);
        out["has_put"] = bool(driver.put);
        out["has_render"] = bool(driver.render);
        out["plain_state"] = driver.save && !definition->save;
        out["has_save"] = bool(driver.save);
        return out;
    }

    // Each array as (dtype, shape, bytes).
    nb::list table(size_t number) const {
        const es_table &found = library.spec.tables[number % ES_MAX_FIELDS];
        nb::list all;
        for (const es_array &array : listed(found.arrays, found.count)) {
            std::vector<int64_t> shape = listed(array.shape, std::min(array.ndim, ES_MAX_DIMS));
            size_t size = es_dtype_bytes(array.dtype);
            for (int64_t length : shape)
                size *= size_t(length);
            all.append(nb::make_tuple(dtype_name(array.dtype), shape, nb::bytes(array.data, size)));
        }
        return all;
    }

    // Each log field's (sum, count) since the last call.
    nb::list take_log() {
        nb::list all;
        for (es_mean &mean : library.log) {
            all.append(nb::make_tuple(mean.sum, mean.count));
            mean = {};
        }
        return all;
    }

    es_definition whole{};
    const es_definition *const definition = &whole;
    es_driver driver{};

    nb::capsule guarded_driver() {
        guard = {};
        guard.inner = driver;
        guarded = es_guard_driver(&guard);
        return nb::capsule(&guarded);
    }

private:
    es_value convert(nb::handle value) {
        es_value out{};
        if (nb::isinstance<nb::str>(value)) {
            out.text = nb::borrow<nb::str>(value).c_str();
        } else if (nb::isinstance<nb::list>(value)) {
            std::vector<es_array> &list = arrays.emplace_back();
            for (nb::handle array : value) {
                auto shape = attribute<std::vector<int64_t>>(array, "shape");
                if (shape.size() > ES_MAX_DIMS)
                    refuse("an option's array has more than 4 axes");
                list.push_back({dtype_named(attribute<std::string>(array, "dtype")),
                                int32_t(shape.size()),
                                {},
                                attribute<nb::bytes>(array, "data").data()});
                std::copy(shape.begin(), shape.end(), list.back().shape);
            }
            out.arrays = list.data();
            out.count = int64_t(list.size());
        } else {
            out.number = nb::cast<double>(value);
        }
        return out;
    }

    es_library library{};
    es_guard guard{};
    es_driver guarded{};
    nb::object kept; // Owns the options' text and data.
    std::deque<std::vector<es_array>> arrays;
};

} // namespace

NB_MODULE(library, module) {
    nb::set_leak_warnings(false);
    module.def("is_pufferlib", [](const std::string &path) {
        void *handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
        return handle && dlsym(handle, "envserver_pufferlib");
    });
    nb::class_<Library>(module, "Library")
        .def(nb::init<const std::string &>())
        .def("options", &Library::options)
        .def("setup", &Library::setup)
        .def("guarded_driver", &Library::guarded_driver)
        .def("table", &Library::table)
        .def("take_log", &Library::take_log)
        .def_prop_ro("name", [](Library &l) { return text(l.definition->name); })
        .def_prop_ro("summary", [](Library &l) { return text(l.definition->summary); })
        .def_prop_ro("driver", [](Library &l) { return nb::capsule(&l.driver); });
}
