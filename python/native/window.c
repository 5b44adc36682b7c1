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
    return call_succeeded(&call, cliq_win_create(call.handle->pointer, call.argument[0].size, space, NULL, &window))
               ? handle_wrap(window_type, window, free_window)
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
    *exported = (struct exported){
        {part, gpu < 0 ? DLPACK_CPU : DLPACK_CUDA, gpu < 0 ? 0 : gpu, 1, DLPACK_UNSIGNED, 8, 1, &exported->length},
        Py_NewRef(owner),
        drop_exported,
        (int64_t)cliq_win_size(window)};
    PyObject *capsule = PyCapsule_New(exported, capsule_name, drop_untaken);
    if (!capsule)
        drop_exported(exported);
    return capsule;
}

static PyMethodDef methods[] = {
    {"export", export_part, METH_VARARGS, NULL},
    {"close", handle_close, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
PyType_Spec window_spec = {"cliq._native.Window", sizeof(struct handle), 0, TYPE_FLAGS, slots};
