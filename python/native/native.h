/* cliq._native: cliq's calls on bare addresses, through Python's stable ABI. The package's Python code checks
 * the buffers, and keeps them alive. */
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <cliq.h>
#include <stdbool.h>

/* A communicator or a window. The GIL guards it. Whoever is last to use a closed one frees it. */
struct handle {
    PyObject base;
    void *pointer;
    void (*release)(void *pointer);
    struct handle *comm; /* of a window, until that is freed */
    int users;
    bool is_closed;
    bool has_raised; /* a fault that concerns peers */
};

struct request {
    PyObject base;
    cliq_request *pending;
    cliq_envelope envelope;
    PyObject *callback;
};

union argument {
    void *address;
    size_t size;
    int number;
    cliq_type type;
    cliq_op op;
    double real;
    const void *bytes;
    PyObject *object;
};

/* One call of cliq, between call_begin and call_end. */
struct call {
    struct handle *handle;
    union argument argument[9];
    cliq_when when;
    struct request *request;
    PyThreadState *thread;
};

extern PyTypeObject *comm_type, *request_type, *window_type;
extern PyType_Spec comm_spec, request_spec, window_spec;

/* The exception for a status and this thread's last error, as a new reference; or raised. */
PyObject *make_error(cliq_status status);
PyObject *raise_error(cliq_status status);

PyObject *handle_wrap(PyTypeObject *type, void *pointer, void (*release)(void *pointer));
PyObject *handle_close(PyObject *self, PyObject *unused);
void object_free(PyObject *self);

/* Reads the arguments, by a letter for each: z, an address or a size; i, an int; d, a float; b, bytes;
 * O, any object, which is not touched; w, when (None for now, BACKGROUND, or a stream). It then drops the
 * GIL, unless the call is for the background: those never wait, and the GIL orders them. `self` may be NULL.
 */
bool call_begin(struct call *call, PyObject *self, const char *letters, PyObject *const *given,
                Py_ssize_t count);
/* Takes the GIL again. Gives the request or None; or NULL, with the exception. */
PyObject *call_end(struct call *call, cliq_status status);
/* Likewise, but says only whether the call succeeded. */
bool call_succeeded(struct call *call, cliq_status status);

enum { BACKGROUND = -1, TYPE_FLAGS = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION };

/* Defines a method. Its expression has the handle as `it`, the arguments as `a`, and `call`. */
#define METHOD(name, letters, expression)                                                                    \
    static PyObject *name(PyObject *self, PyObject *const *given, Py_ssize_t count) {                        \
        struct call call;                                                                                    \
        if (!call_begin(&call, self, letters, given, count))                                                 \
            return NULL;                                                                                     \
        void *const it = call.handle->pointer;                                                               \
        const union argument *const a __attribute__((unused)) = call.argument;                               \
        return call_end(&call, expression);                                                                  \
    }

#define ENTRY(name, function) {name, (PyCFunction)(void (*)(void))(function), METH_FASTCALL, NULL}

PyObject *create_id(PyObject *module, PyObject *const *given, Py_ssize_t count);
PyObject *join(PyObject *module, PyObject *const *given, Py_ssize_t count);
PyObject *adopt(PyObject *module, PyObject *const *given, Py_ssize_t count);
PyObject *comm_pair(PyObject *self, PyObject *const *given, Py_ssize_t count);
PyObject *comm_shrink(PyObject *self, PyObject *const *given, Py_ssize_t count);
PyObject *comm_duplicate(PyObject *self, PyObject *const *given, Py_ssize_t count);
PyObject *comm_create_window(PyObject *self, PyObject *const *given, Py_ssize_t count);
