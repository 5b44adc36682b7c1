/* A window's methods, and its parts as DLPack capsules. */
#include "native.h"

#include <stdlib.h>

static void free_window(void *window) {
    cliq_win_free(window);
}

PyObject *comm_create_window(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, self, "zi", given, count))
        return NULL;
    cliq_win *window;
    const cliq_space space = call.argument[1].number ? CLIQ_DEVICE : CLIQ_HOST;
    if (!call_succeeded(&call,
                        cliq_win_create(call.handle->pointer, call.argument[0].size, space, NULL, &window)))
        return NULL;
    PyObject *wrapped = handle_wrap(window_type, window, free_window);
    if (wrapped)
        ((struct handle *)wrapped)->comm = (struct handle *)Py_NewRef(self);
    return wrapped;
}

METHOD(put, "zzizw", cliq_put(it, a[0].address, a[1].size, a[2].number, a[3].size, call.when))
METHOD(get, "zzizw", cliq_get(it, a[0].address, a[1].size, a[2].number, a[3].size, call.when))
METHOD(put_signal, "zziziw",
       cliq_put_signal(it, a[0].address, a[1].size, a[2].number, a[3].size, a[4].number, call.when))
METHOD(wait_signal, "iiw", cliq_wait_signal(it, a[0].number, a[1].number, CLIQ_FOREVER, call.when))
METHOD(flush, "iw", cliq_flush(it, a[0].number, call.when))

/* Gives whether one came in time. */
static PyObject *take_signal(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, self, "iid", given, count))
        return NULL;
    const union argument *a = call.argument;
    const cliq_status status =
        cliq_wait_signal(call.handle->pointer, a[0].number, a[1].number, a[2].real, CLIQ_NOW);
    return call_succeeded(&call, status == CLIQ_PENDING ? CLIQ_OK : status)
               ? PyBool_FromLong(status == CLIQ_OK)
               : NULL;
}

/* ---- DLPack ---- */

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_UNSIGNED = 1 };
static const char capsule_name[] = "dltensor"; /* whoever takes the tensor renames the capsule */

/* Laid out as DLManagedTensor, with its one length behind it. */
struct exported {
    struct {
        void *data;
        int32_t device_type, device, dimensions;
        uint8_t type, bits;
        uint16_t lanes;
        int64_t *shape, *strides;
        uint64_t offset;
    } tensor;
    PyObject *owner;
    void (*drop)(struct exported *);
    int64_t length;
};

static void drop_exported(struct exported *exported) {
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(exported->owner);
        PyGILState_Release(state);
    }
    free(exported);
}

static void drop_untaken(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, capsule_name))
        drop_exported(PyCapsule_GetPointer(capsule, capsule_name));
}

static PyObject *export_part(PyObject *self, PyObject *arguments) {
    int rank, gpu;
    PyObject *owner;
    if (!PyArg_ParseTuple(arguments, "iiO", &rank, &gpu, &owner))
        return NULL;
    const cliq_win *window = ((struct handle *)self)->pointer;
    void *part = cliq_win_ptr(window, rank);
    if (!part)
        Py_RETURN_NONE;
    struct exported *exported = malloc(sizeof *exported);
    if (!exported)
        return PyErr_NoMemory();
    *exported = (struct exported){{part, gpu < 0 ? DLPACK_CPU : DLPACK_CUDA, gpu < 0 ? 0 : gpu, 1,
                                   DLPACK_UNSIGNED, 8, 1, &exported->length},
                                  Py_NewRef(owner),
                                  drop_exported,
                                  (int64_t)cliq_win_size(window)};
    PyObject *capsule = PyCapsule_New(exported, capsule_name, drop_untaken);
    if (!capsule)
        drop_exported(exported);
    return capsule;
}

static PyMethodDef methods[] = {
    ENTRY("put", put),
    ENTRY("get", get),
    ENTRY("put_signal", put_signal),
    ENTRY("wait_signal", wait_signal),
    ENTRY("take_signal", take_signal),
    ENTRY("flush", flush),
    {"export", export_part, METH_VARARGS, NULL},
    {"close", handle_close, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
PyType_Spec window_spec = {"cliq._native.Window", sizeof(struct handle), 0, TYPE_FLAGS, slots};
