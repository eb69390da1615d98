/* An env in the style of PufferLib 3.0. It observes its tick, rand(), its action, its seed and a
 * shared number. It flags its ending at tick `length`, and starts again in the step after. */
#include <Python.h>
#include <signal.h>

typedef struct Log {
    float score, n;
} Log;

typedef struct Tally {
    Log log;
    double *observations;
    float *actions, *rewards;
    unsigned char *terminals;
    int tick, length;
} Tally;

void c_reset(Tally *env) {
    env->observations[0] = env->tick = 0;
    env->observations[1] = rand();
}

void c_step(Tally *env) {
    if (env->terminals[0]) {
        env->rewards[0] = env->terminals[0] = 0;
        c_reset(env);
        return;
    }
    env->observations[0] = ++env->tick;
    env->observations[1] = rand();
    env->observations[2] = env->actions[0];
    env->rewards[0] = 1;
    env->terminals[0] = env->tick == env->length;
}

void c_render(Tally *env) { (void)env; }
void c_close(Tally *env) { (void)env; }

#define Env Tally
#define MY_SHARED
#define MY_GET
#define MY_PUT
#include "../env_binding.h"

static PyObject *my_shared(PyObject *self, PyObject *args, PyObject *kwargs) {
    static int number = 42;
    PyObject *state = PyDict_New();
    PyDict_SetItemString(state, "number", PyLong_FromVoidPtr(&number));
    return state;
}

static int my_init(Env *env, PyObject *args, PyObject *kwargs) {
    env->length = unpack(kwargs, "length");
    if (env->length == -1) {
        PyErr_SetString(PyExc_ValueError, "length must be positive");
        return 1;
    }
    if (env->length == -2) {
        puts("about to crash");
        raise(SIGSEGV);
    }
    PyObject *number = PyDict_GetItemString(PyDict_GetItemString(kwargs, "state"), "number");
    env->observations[3] = unpack(kwargs, "seed");
    env->observations[4] = *(int *)PyLong_AsVoidPtr(number);
    return 0;
}

static int my_log(PyObject *dict, Log *log) { return assign_to_dict(dict, "score", log->score); }

static PyObject *my_get(PyObject *dict, Env *env) {
    PyObject *length = PyLong_FromLong(env->length);
    PyDict_SetItemString(dict, "length", length);
    Py_DECREF(length);
    return dict;
}

static int my_put(Env *env, PyObject *args, PyObject *kwargs) {
    env->length = unpack(kwargs, "length");
    return 0;
}
