/* The part of CPython's interface that 3.0 bindings use: numbers, pointers and dicts of them.
 * An env that is built on this needs neither Python's headers nor its lock. */
#ifndef ES_PYTHON_H
#define ES_PYTHON_H

#include <stdarg.h>
#include <stdio.h>

#include "../es_dict.h"

#define ES_IMMORTAL (1L << 40)

typedef struct PyTypeObject {
    char unused;
} PyTypeObject;
static PyTypeObject PyLong_Type, PyFloat_Type, PyDict_Type;

/* A dict keeps a number in its item's `value`, and any other object in `ptr`. */
typedef struct PyObject {
    long ob_refcnt;
    PyTypeObject *ob_type;
    double number;
    void *pointer;
    es_dict *dict;
} PyObject;

static PyObject es_none = {.ob_refcnt = ES_IMMORTAL};
#define Py_None (&es_none)
#define Py_RETURN_NONE return Py_None
#define Py_INCREF(object) ((void)(object)->ob_refcnt++)
#define Py_XDECREF Py_DECREF

static inline void Py_DECREF(PyObject *object) {
    if (object && !--object->ob_refcnt)
        free(object);
}

static inline PyObject *es_new_object(PyTypeObject *type, double number, void *pointer) {
    PyObject *object = es_allocated(malloc(sizeof *object));
    *object = (PyObject){1, type, number, pointer, NULL};
    return object;
}

#define PyLong_FromLong(number) es_new_object(&PyLong_Type, (double)(number), NULL)
#define PyBool_FromLong(number) PyLong_FromLong((number) != 0)
#define PyFloat_FromDouble(number) es_new_object(&PyFloat_Type, number, NULL)
#define PyLong_FromVoidPtr(pointer) es_new_object(&PyLong_Type, 0, pointer)
#define PyLong_AsLong(object) ((long)(object)->number)
#define PyFloat_AsDouble(object) ((object)->number)
#define PyLong_AsVoidPtr(object) ((object)->pointer)
#define PyObject_IsTrue(object) ((object)->number != 0)
#define PyLong_Check(object) PyObject_TypeCheck(object, &PyLong_Type)
#define PyFloat_Check(object) PyObject_TypeCheck(object, &PyFloat_Type)
#define PyDict_Check(object) PyObject_TypeCheck(object, &PyDict_Type)

/* Options arrive as doubles, so a whole number passes for a float too. */
static inline int PyObject_TypeCheck(const PyObject *object, const PyTypeObject *type) {
    return object->ob_type == type ||
           (type == &PyFloat_Type && object->ob_type == &PyLong_Type && !object->pointer);
}

static inline PyObject *PyDict_New(void) {
    PyObject *object = es_new_object(&PyDict_Type, 0, NULL);
    object->dict = es_allocated(calloc(1, sizeof(es_dict)));
    return object;
}

static inline int PyDict_SetItemString(PyObject *dict, const char *key, PyObject *value) {
    es_item *item = es_place(dict->dict, key);
    item->value = value->number;
    if ((item->ptr = value->pointer || value->dict ? value : NULL))
        Py_INCREF(value);
    return 0;
}

static inline PyObject *PyDict_GetItemString(PyObject *dict, const char *key) {
    static PyObject lent[256]; /* Borrowed references do not outlive a hook. */
    static unsigned char next;
    const es_item *item = es_find(dict->dict, key);
    if (!item || item->ptr)
        return item ? item->ptr : NULL;
    bool whole = item->value > -0x1p63 && item->value < 0x1p63 && item->value == (long)item->value;
    lent[++next] = (PyObject){ES_IMMORTAL, whole ? &PyLong_Type : &PyFloat_Type, item->value};
    return &lent[next];
}

/* The host keeps the first error, and reports it once the hook has returned. */
#define PyErr_SetString(kind, message) es_host.failed(es_host.self, message)
#define PyErr_Format(kind, ...) es_fail_with(__VA_ARGS__)
#define PyErr_Occurred() ((PyObject *)NULL)

static inline PyObject *es_fail_with(const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    es_host.failed(es_host.self, message);
    return NULL;
}

#endif
