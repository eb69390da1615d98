/* Hosts a PufferLib 3.0 binding. */
#define ES_CONTRACT 3
#include "es_wrap.h"
#include "stand_ins/Python.h"

static int my_init(Env *env, PyObject *args, PyObject *kwargs);
static int my_log(PyObject *dict, Log *log);

static inline double unpack(PyObject *kwargs, const char *key) {
    return es_require(kwargs->dict, key)->value;
}

static inline int assign_to_dict(PyObject *dict, const char *key, float value) {
    es_place(dict->dict, key)->value = value;
    return 0;
}

#define ES_AS_OBJECT(items)                                                                        \
    (&(PyObject){.ob_refcnt = ES_IMMORTAL, .ob_type = &PyDict_Type, .dict = (items)})

static void es_init(void *env, es_dict *kwargs) {
    my_init(env, Py_None, ES_AS_OBJECT(es_kwargs = kwargs));
}

static void es_call_my_log(Log *means, es_dict *out) { my_log(ES_AS_OBJECT(out), means); }

#ifdef MY_SHARED
static PyObject *my_shared(PyObject *self, PyObject *args, PyObject *kwargs);
static void *es_share(es_dict *kwargs) {
    return my_shared(Py_None, Py_None, ES_AS_OBJECT(es_kwargs = kwargs));
}
#endif

#ifdef MY_GET
static PyObject *my_get(PyObject *dict, Env *env);
static const es_dict *es_get(void *env) {
    my_get(ES_AS_OBJECT(es_fresh_output()), env);
    return &es_output;
}
#endif

#ifdef MY_PUT
static int my_put(Env *env, PyObject *args, PyObject *kwargs);
static void es_put(void *env, es_dict *kwargs) {
    if (my_put(env, Py_None, ES_AS_OBJECT(es_kwargs = kwargs)))
        es_host.failed(es_host.self, "my_put refused the value");
}
#endif

ES_PUFFER_EXPORT envserver_pufferlib = {
    ES_PUFFER_COMMON,  .init = es_init,
#ifdef MY_SHARED
    .share = es_share,
#endif
#ifdef MY_GET
    .get = es_get,
#endif
#ifdef MY_PUT
    .put = es_put,
#endif
};
