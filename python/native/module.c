#include "native.h"

PyTypeObject *comm_type, *request_type, *window_type;

static PyMethodDef functions[] = {
    ENTRY("create_id", create_id),
    ENTRY("join", join),
    ENTRY("adopt", adopt),
    {0},
};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

static bool add_number(PyObject *dictionary, const char *name, long value) {
    PyObject *number = PyLong_FromLong(value);
    const bool is_added = number && PyDict_SetItemString(dictionary, name, number) == 0;
    Py_XDECREF(number);
    return is_added;
}

/* CODES has the library's types and operations under their short names, such as "bf16" and "sum". */
static bool add_codes(PyObject *module) {
    PyObject *codes = PyDict_New();
    bool is_whole = codes;
    for (int type = CLIQ_BYTE; is_whole && type <= CLIQ_F64; type++)
        is_whole = add_number(codes, cliq_type_name((cliq_type)type), type);
    for (int op = CLIQ_SUM; is_whole && op <= CLIQ_BXOR; op++)
        is_whole = add_number(codes, cliq_op_name((cliq_op)op), op);
    is_whole = is_whole && PyModule_AddObjectRef(module, "CODES", codes) == 0;
    Py_XDECREF(codes);
    return is_whole;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cliq._native", NULL, -1, functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && add_type(module, &comm_spec, &comm_type) &&
        add_type(module, &request_spec, &request_type) && add_type(module, &window_spec, &window_type) &&
        add_codes(module) && PyModule_AddIntConstant(module, "BACKGROUND", BACKGROUND) == 0 &&
        PyModule_AddStringConstant(module, "VERSION", cliq_version()) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
