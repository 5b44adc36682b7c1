/* What every method does before and after its call of cliq. */
#include "native.h"

#include <limits.h>
#include <string.h>

PyObject *make_error(cliq_status status) {
    const char *message = cliq_last_error();
    PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
    PyObject *errors = text ? PyImport_ImportModule("cliq.errors") : NULL;
    PyObject *error =
        errors ? PyObject_CallMethod(errors, "from_status", "sO", cliq_status_name(status), text) : NULL;
    Py_XDECREF(errors);
    Py_XDECREF(text);
    return error;
}

PyObject *raise_error(cliq_status status) {
    PyObject *error = make_error(status);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

/* ---- Handles ---- */

PyObject *handle_wrap(PyTypeObject *type, void *pointer, void (*release)(void *pointer)) {
    struct handle *handle = (struct handle *)PyType_GenericAlloc(type, 0);
    if (handle) {
        handle->pointer = pointer;
        handle->release = release;
    } else {
        release(pointer);
    }
    return (PyObject *)handle;
}

static void release_if_unused(struct handle *handle) {
    void *pointer = handle->pointer;
    if (!handle->is_closed || handle->users || !pointer)
        return;
    handle->pointer = NULL;
    PyThreadState *thread = PyEval_SaveThread(); /* the last callbacks need the GIL */
    handle->release(pointer);
    PyEval_RestoreThread(thread);
    Py_CLEAR(handle->comm);
}

PyObject *handle_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    ((struct handle *)self)->is_closed = true;
    release_if_unused((struct handle *)self);
    Py_RETURN_NONE;
}

void object_free(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* ---- Calls ---- */

static int read_int(PyObject *given) {
    const long number = PyLong_AsLong(given);
    if (number < INT_MIN || number > INT_MAX)
        PyErr_Format(PyExc_OverflowError, "%ld does not fit in 32 bits", number);
    return (int)number;
}

static void read_when(struct call *call, PyObject *given) {
    if (given == Py_None)
        return;
    void *stream = PyLong_AsVoidPtr(given);
    if ((intptr_t)stream != BACKGROUND)
        call->when = cliq_on(stream);
    else if ((call->request = (struct request *)PyType_GenericAlloc(request_type, 0)))
        call->when = cliq_async(&call->request->pending);
}

static void read_argument(struct call *call, char letter, PyObject *given, union argument *argument) {
    switch (letter) {
    case 'z': argument->size = PyLong_AsSize_t(given); break;
    case 'i': argument->number = read_int(given); break;
    case 'd': argument->real = PyFloat_AsDouble(given); break;
    case 'b': argument->bytes = PyBytes_AsString(given); break;
    case 'w': read_when(call, given); break;
    default: argument->object = given;
    }
}

bool call_begin(struct call *call, PyObject *self, const char *letters, PyObject *const *given,
                Py_ssize_t count) {
    *call = (struct call){.handle = (struct handle *)self, .when = CLIQ_NOW};
    if ((size_t)count != strlen(letters)) {
        PyErr_Format(PyExc_TypeError, "takes %zu arguments, but got %zd", strlen(letters), count);
        return false;
    }
    if (self && call->handle->is_closed) {
        raise_error(cliq_set_error(CLIQ_ERR_ARGUMENT, "the group has been destroyed"));
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        read_argument(call, letters[i], given[i], &call->argument[i]);
        if (PyErr_Occurred())
            return false;
    }
    if (self)
        call->handle->users++;
    if (!call->request)
        call->thread = PyEval_SaveThread();
    return true;
}

bool call_succeeded(struct call *call, cliq_status status) {
    if (call->thread)
        PyEval_RestoreThread(call->thread);
    if (status != CLIQ_OK)
        raise_error(status);
    if (call->handle) {
        struct handle *comm = call->handle->comm ? call->handle->comm : call->handle;
        comm->has_raised |= status >= CLIQ_ERR_TIMEOUT && status <= CLIQ_ERR_ABORTED;
        call->handle->users--;
        release_if_unused(call->handle);
    }
    return status == CLIQ_OK;
}

PyObject *call_end(struct call *call, cliq_status status) {
    if (call_succeeded(call, status))
        return call->request ? &call->request->base : Py_NewRef(Py_None);
    Py_XDECREF((PyObject *)call->request);
    return NULL;
}
