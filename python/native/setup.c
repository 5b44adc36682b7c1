/* The ways to make a communicator. */
#include "native.h"

#include <string.h>

static void free_comm(void *comm) {
    cliq_comm_free(comm);
}

static PyObject *end_with_comm(struct call *call, cliq_status status, cliq_comm **comm) {
    return call_succeeded(call, status) ? handle_wrap(comm_type, *comm, free_comm) : NULL;
}

static cliq_options on_host(double timeout) {
    return (cliq_options){.size = sizeof(cliq_options), .timeout = timeout, .gpu = CLIQ_GPU_NONE};
}

static cliq_options on_gpu(int ordinal) {
    return (cliq_options){.size = sizeof(cliq_options), .gpu = CLIQ_GPU(ordinal)};
}

PyObject *create_id(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, NULL, "i", given, count))
        return NULL;
    cliq_id id;
    const cliq_options options = {.size = sizeof options,
                                  .flags = call.argument[0].number ? CLIQ_ACROSS_HOSTS : 0};
    return call_succeeded(&call, cliq_id_create(&options, &id))
               ? PyBytes_FromStringAndSize((const char *)id.bytes, sizeof id.bytes)
               : NULL;
}

static bool has_length(PyObject *bytes, size_t length, const char *name) {
    const Py_ssize_t found = PyBytes_Size(bytes);
    if (found >= 0 && (size_t)found != length)
        PyErr_Format(PyExc_ValueError, "%s has %zd bytes, but needs %zu", name, found, length);
    return !PyErr_Occurred();
}

PyObject *join(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if ((count && !has_length(given[0], sizeof(cliq_id), "the id")) ||
        !call_begin(&call, NULL, "biid", given, count))
        return NULL;
    const union argument *a = call.argument;
    const cliq_options options = on_host(a[3].real);
    cliq_comm *comm;
    return end_with_comm(&call, cliq_comm_create(a[0].bytes, a[1].number, a[2].number, &options, &comm),
                         &comm);
}

/* Runs on adopt's own thread, in whose state it leaves any exception. */
static int gather_in_python(void *context, const void *own, void *all, size_t bytes) {
    struct call *call = context;
    const size_t total = bytes * (size_t)call->argument[2].number;
    PyEval_RestoreThread(call->thread);
    PyObject *record = PyBytes_FromStringAndSize(own, (Py_ssize_t)bytes);
    PyObject *records = record ? PyObject_CallFunctionObjArgs(call->argument[0].object, record, NULL) : NULL;
    const bool has_all = records && has_length(records, total, "the all-gather's result");
    if (has_all)
        memcpy(all, PyBytes_AsString(records), total);
    Py_XDECREF(records);
    Py_XDECREF(record);
    call->thread = PyEval_SaveThread();
    return !has_all;
}

PyObject *adopt(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, NULL, "Oiid", given, count))
        return NULL;
    const union argument *a = call.argument;
    const cliq_options options = on_host(a[3].real);
    cliq_comm *comm;
    const cliq_status status =
        cliq_comm_adopt(gather_in_python, &call, a[1].number, a[2].number, &options, &comm);
    PyEval_RestoreThread(call.thread);
    call.thread = NULL;
    return PyErr_Occurred() ? NULL : end_with_comm(&call, status, &comm);
}

PyObject *comm_duplicate(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, self, "i", given, count))
        return NULL;
    const cliq_options options = on_gpu(call.argument[0].number);
    cliq_comm *copy;
    return end_with_comm(&call, cliq_comm_dup(call.handle->pointer, &options, &copy), &copy);
}

PyObject *comm_pair(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, self, "iii", given, count))
        return NULL;
    const int ranks[] = {call.argument[0].number, call.argument[1].number};
    const cliq_options options = on_gpu(call.argument[2].number);
    cliq_comm *pair;
    return end_with_comm(&call, cliq_comm_subset(call.handle->pointer, ranks, 2, ranks[0], &options, &pair),
                         &pair);
}

PyObject *comm_shrink(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, self, "bz", given, count))
        return NULL;
    const union argument *a = call.argument;
    const cliq_options options = on_host(0);
    cliq_comm *rest;
    return end_with_comm(
        &call, cliq_comm_shrink(call.handle->pointer, a[0].bytes, a[1].size, &options, &rest), &rest);
}
