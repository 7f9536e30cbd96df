// Front: a base class whose instances, when called, try the compiled path before any Python runs.
// A call that the path does not take goes on to the class's own __call__. calls/fronts.py is the one user.
#include "call_path.h"

// An instance's attribute `_front` holds these. calls/fronts.py says what they mean.
enum { TAG, TAKES_SUBSCRIPTS, TABLE, NEUTRAL_OPTIONS, SETTING_COUNT };

static struct { PyObject *front, *call, *out, *alpha, *beta, *zero, *one; } known;

static bool is_among(PyObject *value, PyObject *tuple) {
    for (Py_ssize_t n = 0; n < PyTuple_Size(tuple); n++)
        if (PyTuple_GetItem(tuple, n) == value) return true;
    return false;
}

// False if an option asks for more than the compiled path does. Names in source code are interned, so identity will do.
static bool read_options(PyObject **call, PyObject *options, PyObject *neutral) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; options && PyDict_Next(options, &at, &name, &value);) {
        const int place = name == known.out ? OUT : name == known.alpha ? GIVEN_ALPHA : name == known.beta ? GIVEN_BETA : 0;
        PyObject *values = place ? NULL : PyDict_GetItem(neutral, name);
        if (place) call[place] = value;
        else if (!values || !is_among(value, values)) return false;
    }
    return true;
}

// One list of the interleaved form, as a tuple. NULL if it is anything unusual, which Python then reads.
static PyObject *modes_of(PyObject *labels) {
    PyObject *modes = PyTuple_CheckExact(labels) ? Py_NewRef(labels) : PyList_CheckExact(labels) ? PyList_AsTuple(labels) : NULL;
    for (Py_ssize_t n = 0; modes && n < PyTuple_Size(modes); n++) {
        PyObject *mode = PyTuple_GetItem(modes, n);
        if (!PyLong_CheckExact(mode) && !PyUnicode_CheckExact(mode) && mode != Py_Ellipsis) Py_CLEAR(modes);
    }
    return modes;
}

// Gives the subscripts as notation.split_arguments does, or NULL. It sets `operands` either way, perhaps to NULL.
static PyObject *split_arguments(PyObject *arguments, PyObject **operands) {
    const Py_ssize_t count = PyTuple_Size(arguments);
    if (count < 2) return NULL;
    if (PyUnicode_CheckExact(PyTuple_GetItem(arguments, 0))) {
        *operands = PyTuple_GetSlice(arguments, 1, count);
        return Py_NewRef(PyTuple_GetItem(arguments, 0));
    }
    PyObject *terms = (*operands = PyTuple_New(count / 2)) ? PyTuple_New(count / 2) : NULL;
    for (Py_ssize_t n = 0; terms && n < count / 2; n++) {
        PyObject *modes = modes_of(PyTuple_GetItem(arguments, 2 * n + 1));
        PyTuple_SetItem(*operands, n, Py_NewRef(PyTuple_GetItem(arguments, 2 * n)));
        if (!modes || PyTuple_SetItem(terms, n, modes)) Py_CLEAR(terms);
    }
    PyObject *output = !terms ? NULL : count % 2 ? modes_of(PyTuple_GetItem(arguments, count - 1)) : Py_NewRef(Py_None);
    PyObject *subscripts = output ? PyTuple_Pack(2, terms, output) : NULL;
    Py_XDECREF(terms);
    Py_XDECREF(output);
    return subscripts;
}

// The result; None if Python must take the call; or NULL with an exception.
static PyObject *try_compiled(PyObject *settings, PyObject *arguments, PyObject *options) {
    if (!PyTuple_Check(settings) || PyTuple_Size(settings) != SETTING_COUNT) return Py_NewRef(Py_None);
    PyObject *tag = PyTuple_GetItem(settings, TAG), *table = PyTuple_GetItem(settings, TABLE);
    PyObject *call[ARGUMENT_COUNT] = {tag, arguments, Py_None, known.one, known.zero, Py_False, table};
    if (!read_options(call, options, PyTuple_GetItem(settings, NEUTRAL_OPTIONS))) return Py_NewRef(Py_None);
    if (PyTuple_GetItem(settings, TAKES_SUBSCRIPTS) != Py_True) return run_call(NULL, call, ARGUMENT_COUNT);
    call[OPERANDS] = NULL;
    PyObject *subscripts = split_arguments(arguments, &call[OPERANDS]);
    call[CALL_KEY] = !subscripts || !call[OPERANDS] ? NULL : tag == Py_None ? Py_NewRef(subscripts) : PyTuple_Pack(2, subscripts, tag);
    PyObject *result = call[CALL_KEY] ? run_call(NULL, call, ARGUMENT_COUNT) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Py_XDECREF(subscripts);
    Py_XDECREF(call[CALL_KEY]);
    Py_XDECREF(call[OPERANDS]);
    return result;
}

static PyObject *call_front(PyObject *self, PyObject *arguments, PyObject *options) {
    PyObject *settings = PyObject_GetAttr(self, known.front);
    PyObject *result = settings ? try_compiled(settings, arguments, options) : NULL;
    Py_XDECREF(settings);
    if (result != Py_None) return result;
    Py_DECREF(result);
    PyObject *method = PyObject_GetAttr(self, known.call);
    result = method ? PyObject_Call(method, arguments, options) : NULL;
    Py_XDECREF(method);
    return result;
}

// Gives a class its __call__ and leaves its slot alone. Setting the attribute would put Python in front again.
PyObject *set_call_behind(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type, *method;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyType_Type, &type, &method)) return NULL;
    PyObject *members = PyObject_GenericGetDict(type, NULL);
    const bool is_set = members && !PyDict_SetItem(members, known.call, method);
    Py_XDECREF(members);
    PyType_Modified((PyTypeObject *)type);
    return is_set ? Py_NewRef(Py_None) : NULL;
}

static PyType_Slot slots[] = {{Py_tp_call, (void *)call_front}, {0, NULL}};
static PyType_Spec spec = {"tensorops.native._call_path.Front", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

#define INTERNED(field, text) (known.field = PyUnicode_InternFromString(text))

PyObject *new_front_type(void) {
    const bool are_made = INTERNED(front, "_front") && INTERNED(call, "__call__") && INTERNED(out, "out") && INTERNED(alpha, "alpha") &&
                          INTERNED(beta, "beta") && (known.zero = PyLong_FromLong(0)) && (known.one = PyLong_FromLong(1));
    return are_made ? PyType_FromSpec(&spec) : NULL;
}
