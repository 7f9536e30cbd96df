// The module's functions. calls/compiled.py is their one user, and says what they are for.
#include "call_path.h"

// A front is whatever stands for all of a call's arguments but its arrays. None if the call has no signature.
static PyObject *key_of(Call *call, PyObject *const *arguments) {
    PyObject *front = arguments[0], *operands = arguments[1], *out = arguments[2];
    if (!read_call(call, operands, out, arguments[3] == Py_True)) Py_RETURN_NONE;
    PyObject *signature = PyBytes_FromStringAndSize(call->signature, call->length);
    PyObject *key = signature ? PyTuple_Pack(2, front, signature) : NULL;
    Py_XDECREF(signature);
    return key;
}

static PyObject *key(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    Call call;
    if (count == 4) return key_of(&call, arguments);
    return PyErr_Format(PyExc_TypeError, "key takes a front, operands, out and ignores_autocast");
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    Call call;
    if (count != 5 || !PyDict_Check(arguments[4])) return PyErr_Format(PyExc_TypeError, "run takes key's arguments and a table");
    PyObject *found = key_of(&call, arguments);
    if (!found || found == Py_None) return found;
    // The entry is held, since another thread may take it out of the table while it runs.
    PyObject *entry = Py_XNewRef(PyDict_GetItemWithError(arguments[4], found));
    Py_DECREF(found);
    if (!entry) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *result = Py_TYPE(entry) == entry_type ? run_entry(entry, &call, arguments[1], arguments[2])
                                                    : PyErr_Format(PyExc_TypeError, "the table holds %R, which is no entry", entry);
    Py_DECREF(entry);
    return result;
}

static PyMethodDef functions[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"key", (PyCFunction)(void (*)(void))key, METH_FASTCALL, NULL},
    {"function_entry", function_entry, METH_O, NULL},
    {"launch_entry", launch_entry, METH_VARARGS, NULL},
    {"know_numpy", know_numpy, METH_VARARGS, NULL},
    {"know_torch", know_torch, METH_VARARGS, NULL},
    {"know_cupy", know_cupy, METH_O, NULL},
    {"know_driver", know_driver, METH_VARARGS, NULL},
    {"know_cublas", know_cublas, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorops.native._call_path", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__call_path(void) {
    if (!intern_names() || !(entry_type = (PyTypeObject *)PyType_FromSpec(&entry_spec))) return NULL;
    return PyModule_Create(&definition);
}
