// The module's functions. calls/compiled.py says what they are for.
#include "call_path.h"

#include <string.h>

// While someone observes calls, Python must see each one begin, and is told which entry ran it. See calls/notes.py.
static struct { PyObject *profiles, *is_observing, *note; } observers;

static PyObject *know_observers(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *profiles, *is_observing, *note;
    if (!PyArg_ParseTuple(arguments, "O!OO", &PyList_Type, &profiles, &is_observing, &note)) return NULL;
    keep(&observers.is_observing, is_observing);
    keep(&observers.note, note);
    keep(&observers.profiles, profiles);
    return Py_NewRef(Py_None);
}

static bool has_profiles(void) { return observers.profiles && PyList_Size(observers.profiles); }

static bool would_escape_observers(const Call *call) {
    const bool is_wanted = has_profiles() || (observers.profiles && call->has_tensors && is_torch_profiling());
    return is_wanted && !is_true(observers.is_observing);
}

// Takes over the reference to the result, and gives it back unless the note fails.
static PyObject *noted(PyObject *result, PyObject *entry) {
    if (!has_profiles() || !result || result == Py_None || result == Py_NotImplemented) return result;
    PyObject *nothing = PyObject_CallFunctionObjArgs(observers.note, executable_of(entry), NULL);
    if (!nothing) Py_CLEAR(result);
    Py_XDECREF(nothing);
    return result;
}

static bool read_arguments(Call *call, PyObject *const *arguments, Py_ssize_t count) {
    call->heap = NULL;
    if (count != ARGUMENT_COUNT) return PyErr_Format(PyExc_TypeError, "a call is read from %d arguments", ARGUMENT_COUNT) != NULL;
    return read_scalars(&call->scalars, arguments[GIVEN_ALPHA], arguments[GIVEN_BETA]) &&
           read_call(call, arguments[OPERANDS], arguments[OUT], arguments[IGNORES_AUTOCAST] == Py_True);
}

// What to give for a call that could not be read.
static PyObject *unless_raised(PyObject *answer) { return PyErr_Occurred() ? NULL : Py_NewRef(answer); }

static PyObject *key_of(Call *call, PyObject *call_key, bool is_exact) {
    const Py_ssize_t more = is_exact ? call->number_count * (Py_ssize_t)sizeof(int64_t) + 1 : 0;
    if (is_exact) memcpy(call->look + call->look_bytes, call->numbers, (size_t)more - 1);
    if (is_exact) call->look[call->look_bytes + more - 1] = 'x';  // No look ends so.
    PyObject *signature = PyBytes_FromStringAndSize(call->look, call->look_bytes + more);
    PyObject *key = signature ? PyTuple_Pack(2, call_key, signature) : NULL;
    Py_XDECREF(signature);
    return key;
}

// The last argument tells whether the key is for these extents alone. None if the call has no such key.
static PyObject *key(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    Call call;
    const bool is_read = read_arguments(&call, arguments, count), is_exact = is_read && arguments[LAST] == Py_True;
    const bool has_key = is_read && (!is_exact || call.is_launchable);
    PyObject *found = has_key ? key_of(&call, arguments[CALL_KEY], is_exact) : unless_raised(Py_None);
    end_call(&call);
    return found;
}

// The extents and strides, in the order in which formulas take them.
static PyObject *numbers(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    Call call;
    PyObject *found = read_arguments(&call, arguments, count) && call.is_launchable
                          ? PyBytes_FromStringAndSize((const char *)call.numbers, call.number_count * (Py_ssize_t)sizeof(int64_t))
                          : unless_raised(Py_None);
    end_call(&call);
    return found;
}

// The last argument is a table, which gives a tuple of entries for a key. The first whose guards the call passes takes it.
static PyObject *run_under(Call *call, PyObject *const *arguments, bool is_exact, bool only_asks) {
    PyObject *found = key_of(call, arguments[CALL_KEY], is_exact);
    // The entries are held, since another thread may take them out of the table while they run.
    PyObject *entries = found ? Py_XNewRef(PyDict_GetItemWithError(arguments[LAST], found)) : NULL;
    Py_XDECREF(found);
    const Py_ssize_t count = entries ? PyTuple_Size(entries) : 0;
    PyObject *result = PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    for (Py_ssize_t n = 0; n < count && result == Py_NotImplemented; n++) {
        PyObject *entry = PyTuple_GetItem(entries, n);
        Py_DECREF(result);
        result = Py_TYPE(entry) == entry_type ? noted(run_entry(entry, call, arguments[OPERANDS], arguments[OUT], only_asks), entry)
                                              : PyErr_Format(PyExc_TypeError, "the table holds %R, which is no entry", entry);
    }
    Py_XDECREF(entries);
    return result;
}

static PyObject *look_up(PyObject *const *arguments, Py_ssize_t count, bool only_asks) {
    Call call;
    if (count == ARGUMENT_COUNT && !PyDict_Check(arguments[LAST])) return PyErr_Format(PyExc_TypeError, "the last argument must be a table");
    const bool is_read = read_arguments(&call, arguments, count) && (only_asks || !would_escape_observers(&call)) && !PyErr_Occurred();
    PyObject *result = is_read && call.is_launchable ? run_under(&call, arguments, true, only_asks) : unless_raised(Py_NotImplemented);
    if (is_read && result == Py_NotImplemented) {
        Py_DECREF(result);
        result = run_under(&call, arguments, false, only_asks);
    }
    end_call(&call);
    return result;
}

PyObject *run_call(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    PyObject *result = look_up(arguments, count, false);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
    return Py_NewRef(Py_None);
}

static PyObject *has_entry(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    PyObject *result = look_up(arguments, count, true), *answer = result ? PyBool_FromLong(result == Py_None) : NULL;
    Py_XDECREF(result);
    return answer;
}

static PyMethodDef functions[] = {
    {"run", (PyCFunction)(void (*)(void))run_call, METH_FASTCALL, NULL},
    {"key", (PyCFunction)(void (*)(void))key, METH_FASTCALL, NULL},
    {"has_entry", (PyCFunction)(void (*)(void))has_entry, METH_FASTCALL, NULL},
    {"numbers", (PyCFunction)(void (*)(void))numbers, METH_FASTCALL, NULL},
    {"function_entry", function_entry, METH_O, NULL},
    {"launch_entry", launch_entry, METH_VARARGS, NULL},
    {"set_call_behind", set_call_behind, METH_VARARGS, NULL},
    {"know_observers", know_observers, METH_VARARGS, NULL},
    {"know_numpy", know_numpy, METH_VARARGS, NULL},
    {"know_torch", know_torch, METH_VARARGS, NULL},
    {"know_cupy", know_cupy, METH_O, NULL},
    {"know_driver", know_driver, METH_VARARGS, NULL},
    {"know_cublas", know_cublas, METH_VARARGS, NULL},
    {"know_loops", know_loops, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorops.native._call_path", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__call_path(void) {
    if (!intern_names() || !(entry_type = (PyTypeObject *)PyType_FromSpec(&entry_spec))) return NULL;
    PyObject *front_type = new_front_type(), *module = front_type ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddObjectRef(module, "Front", front_type)) Py_CLEAR(module);
    Py_XDECREF(front_type);
    return module;
}
