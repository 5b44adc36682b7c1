/* A call in the background. Its owner waits for it or hands it over, from one thread at a time. */
#include "native.h"

/* Gives whether the request is done. A wait that has a limit lets Python handle signals meanwhile. */
static PyObject *wait_for(PyObject *self, PyObject *argument) {
    const double slice = 0.1;
    double left = PyFloat_AsDouble(argument);
    cliq_status status = CLIQ_PENDING;
    while (status == CLIQ_PENDING) {
        if (PyErr_Occurred() || PyErr_CheckSignals())
            return NULL;
        PyThreadState *thread = PyEval_SaveThread();
        status = cliq_wait(&((struct request *)self)->pending, left < slice ? left : slice);
        PyEval_RestoreThread(thread);
        left -= slice;
        if (status == CLIQ_PENDING && left <= 0)
            Py_RETURN_FALSE;
    }
    return status == CLIQ_OK ? Py_NewRef(Py_True) : raise_error(status);
}

static PyObject *cancel(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const cliq_status status = cliq_cancel(((struct request *)self)->pending);
    return status == CLIQ_OK ? Py_NewRef(Py_None) : raise_error(status);
}

static void call_back(void *context, cliq_status status) {
    struct request *request = context;
    if (!Py_IsInitialized())
        return;
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *error = status == CLIQ_OK ? Py_NewRef(Py_None) : make_error(status);
    PyObject *result = error ? PyObject_CallFunctionObjArgs(request->callback, error, NULL) : NULL;
    if (!result)
        PyErr_WriteUnraisable(request->callback);
    Py_XDECREF(result);
    Py_XDECREF(error);
    Py_CLEAR(request->callback);
    Py_DECREF(request);
    PyGILState_Release(state);
}

static PyObject *when_done(PyObject *self, PyObject *callback) {
    struct request *request = (struct request *)self;
    const cliq_status status = cliq_request_callback(&request->pending, call_back, request);
    if (status != CLIQ_OK)
        return raise_error(status);
    request->callback = Py_NewRef(callback); /* in time, since call_back needs the GIL */
    Py_INCREF(self);
    Py_RETURN_NONE;
}

static PyObject *envelope(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const cliq_envelope *found = &((struct request *)self)->envelope;
    return Py_BuildValue("in", found->source, (Py_ssize_t)found->bytes);
}

/* One that is still pending stays, since cliq may yet write its envelope. */
static void drop(PyObject *self) {
    if (!((struct request *)self)->pending)
        object_free(self);
}

static PyMethodDef methods[] = {
    {"wait", wait_for, METH_O, NULL},
    {"cancel", cancel, METH_NOARGS, NULL},
    {"when_done", when_done, METH_O, NULL},
    {"envelope", envelope, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_dealloc, drop}, {0}};
PyType_Spec request_spec = {"cliq._native.Request", sizeof(struct request), 0, TYPE_FLAGS, slots};
