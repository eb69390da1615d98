// Loads the library of a PufferLib env.
#include "segment.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include <dlfcn.h>

#include <cstdlib>
#include <map>

extern "C" {
#include "pufferlib/hosted.h"
}

namespace {

class Hosted {
public:
    using Option = std::tuple<double, std::string, std::vector<double>>; // As options.py has it.

    explicit Hosted(const std::string &path) {
        void *handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); // For the life of the process.
        void *found = handle ? dlsym(handle, "envserver_pufferlib") : nullptr;
        if (!found)
            throw std::invalid_argument("it is not a PufferLib env");
        hosted.definition = static_cast<const es_puffer_definition *>(found);
        if (hosted.definition->abi_version != ES_PUFFER_ABI_VERSION)
            throw std::invalid_argument(
                "it was built for PufferLib ABI version " +
                std::to_string(hosted.definition->abi_version) + " and this envserver has " +
                std::to_string(ES_PUFFER_ABI_VERSION) + "; rebuild it with `envserver build`");
    }

    nb::dict declared() const {
        const es_puffer_definition &env = *hosted.definition;
        nb::dict out;
        out["name"] = env.name;
        out["contract"] = env.contract;
        out["env_bytes"] = env.env_bytes;
        out["observation_dtype"] = env.observation_dtype;
        out["action_dtype"] = env.action_dtype;
        out["observation_size"] = env.observation_size;
        out["action_sizes"] = std::vector(env.action_sizes, env.action_sizes + env.action_count);
        out["has_mask"] = env.has_mask;
        out["defaults"] = env.defaults ? env.defaults : "{}";
        return out;
    }

    void configure(std::map<std::string, Option> given, int32_t agents, int32_t observation_size,
                   int32_t action_size, double action_low, double action_high) {
        kwargs = std::move(given);
        hosted.seed = kwargs.count("seed") ? int64_t(std::get<0>(kwargs["seed"])) : 0;
        if (hosted.definition->contract == 3)
            kwargs.emplace("seed", Option());
        if (hosted.definition->share)
            kwargs.emplace("state", Option());
        auto *items = static_cast<es_item *>(std::calloc(kwargs.size() + 1, sizeof(es_item)));
        if (!items)
            throw std::bad_alloc();
        hosted.kwargs = {items, 0, int(kwargs.size()), "env"};
        for (auto &[key, option] : kwargs) {
            auto &[value, text, list] = option;
            items[hosted.kwargs.size++] = {
                key.c_str(),     value, nullptr, text.c_str(), list.empty() ? nullptr : list.data(),
                int(list.size())};
        }
        hosted.agents = agents;
        hosted.observation_size = observation_size;
        hosted.action_size = action_size;
        hosted.action_low = action_low;
        hosted.action_high = action_high;
    }

    nb::capsule make_driver(int32_t agents, int64_t pool_envs, bool alone, bool keeps_terminals,
                            std::vector<std::string> value_names) {
        names = std::move(value_names);
        values.clear();
        for (const std::string &name : names)
            values.push_back(name.c_str());
        hosted.agents = agents;
        hosted.pool_envs = pool_envs;
        hosted.alone = alone;
        hosted.keeps_terminals = keeps_terminals;
        hosted.values = values.data();
        driver = es_hosted_driver(&hosted);
        return nb::capsule(&driver);
    }

    // Each field's (sum, count) since the last call.
    nb::dict take_log() {
        double count = 0;
        const es_dict *means = es_hosted_take_log(&hosted, &count);
        if (!means)
            throw std::bad_alloc();
        nb::dict all;
        for (int i = 0; i < means->size; i++)
            all[means->items[i].key] = nb::make_tuple(means->items[i].value * count, count);
        return all;
    }

    es_hosted hosted{};

private:
    es_driver driver{};
    std::map<std::string, Option> kwargs;
    std::vector<std::string> names;
    std::vector<const char *> values;
};

} // namespace

NB_MODULE(hosted, module) {
    nb::set_leak_warnings(false);
    nb::class_<Hosted>(module, "Hosted")
        .def(nb::init<const std::string &>())
        .def("declared", &Hosted::declared)
        .def("configure", &Hosted::configure)
        .def("trial", [](Hosted &l, int out) { es_hosted_trial(&l.hosted, out); })
        .def("driver", &Hosted::make_driver)
        .def("take_log", &Hosted::take_log);
}
