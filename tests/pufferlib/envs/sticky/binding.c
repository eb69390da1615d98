/* An env in the style of PufferLib 3.0 that sets its terminal every `length` steps, and never
 * clears it. It starts again by c_reset, or with `inline_restart` without it. */
#include <Python.h>

typedef struct Log {
    float n;
} Log;

typedef struct Sticky {
    Log log;
    float *observations, *rewards;
    int *actions;
    unsigned char *terminals;
    int length, inline_restart;
} Sticky;

void c_reset(Sticky *env) { env->observations[0] = 0; }

void c_step(Sticky *env) {
    env->rewards[0] = 1;
    if (++env->observations[0] < env->length)
        return;
    env->terminals[0] = 1;
    if (env->inline_restart)
        env->observations[0] = 0;
    else
        c_reset(env);
}

void c_render(Sticky *env) { (void)env; }
void c_close(Sticky *env) { (void)env; }

#define Env Sticky
#include "../env_binding.h"

static int my_init(Env *env, PyObject *args, PyObject *kwargs) {
    env->length = unpack(kwargs, "length");
    env->inline_restart = unpack(kwargs, "inline_restart");
    return 0;
}

static int my_log(PyObject *dict, Log *log) { return 0; }
