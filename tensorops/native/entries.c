// An entry runs the calls of one signature: through a Python function of the operands, or as launches on a GPU.
#include "call_path.h"

#include <structmember.h>

// out meets an operand if its address minus the operand's lies strictly between `low` and `high`.
typedef struct { Py_ssize_t position; long long low, high; } Hazard;

typedef struct {
    PyObject_HEAD
    long long calls, limit;  // from `limit` calls on, Python takes them again
    PyObject *function;
    PyObject *given;  // the arguments that made a launch entry; all the objects below are borrowed from it
    PyObject *device, *current_stream, *make_scratch, *make_result, *note_written;
    unsigned long long context;
    Py_ssize_t operand_count, hazard_count;
    Hazard *hazards;
    Record *records;
} Entry;

PyTypeObject *entry_type;

static Entry *new_entry(void) {
    Entry *entry = (Entry *)PyType_GenericAlloc(entry_type, 0);
    if (entry) entry->limit = LLONG_MAX;
    return entry;
}

static void free_entry(PyObject *self) {
    Entry *entry = (Entry *)self;
    PyMem_Free(entry->records);
    PyMem_Free(entry->hazards);
    Py_XDECREF(entry->function);
    Py_XDECREF(entry->given);
    PyObject_Free(self);
    Py_DECREF((PyObject *)entry_type);
}

PyObject *function_entry(PyObject *Py_UNUSED(module), PyObject *function) {
    Entry *entry = new_entry();
    if (entry) entry->function = Py_NewRef(function);
    return (PyObject *)entry;
}

static bool read_launch_entry(Entry *e) {
    PyObject *hazards, *records, *held;
    if (!PyArg_ParseTuple(e->given, "nOKOOOOO!O!O", &e->operand_count, &e->device, &e->context, &e->current_stream, &e->make_scratch,
                          &e->make_result, &e->note_written, &PyTuple_Type, &hazards, &PyTuple_Type, &records, &held))
        return false;
    e->hazard_count = PyTuple_Size(hazards);
    if (!(e->hazards = PyMem_Calloc((size_t)e->hazard_count + 1, sizeof(Hazard)))) return PyErr_NoMemory() != NULL;
    bool is_sound = driver.launch != NULL;
    for (Py_ssize_t n = 0; n < e->hazard_count; n++) {
        Hazard *hazard = &e->hazards[n];
        if (!PyArg_Parse(PyTuple_GetItem(hazards, n), "(nLL)", &hazard->position, &hazard->low, &hazard->high)) return false;
        is_sound = is_sound && hazard->position >= 0 && hazard->position < e->operand_count;
    }
    if (!is_sound) PyErr_SetString(PyExc_ValueError, "an entry needs the driver, and hazards among its operands");
    return is_sound && (e->records = read_records(records, e->operand_count + 2)) != NULL;
}

PyObject *launch_entry(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Entry *entry = new_entry();
    if (!entry) return NULL;
    entry->given = Py_NewRef(arguments);
    if (!read_launch_entry(entry)) Py_CLEAR(entry);
    return (PyObject *)entry;
}

// A maker takes the stream, and gives a fresh array with its address.
static PyObject *allocate(PyObject *maker, PyObject *stream, uintptr_t *address) {
    PyObject *made = PyObject_CallFunctionObjArgs(maker, stream, NULL), *array = NULL;
    PyObject *number = made ? PyTuple_GetItem(made, 1) : NULL;
    if (number) *address = (uintptr_t)PyLong_AsVoidPtr(number);
    if (number && !PyErr_Occurred()) array = Py_NewRef(PyTuple_GetItem(made, 0));
    Py_XDECREF(made);
    return array;
}

static bool is_ordinary(const Entry *entry, const Call *call, PyObject *out, void *stream) {
    void *context = NULL;
    int is_capturing = 0;
    if (call->operand_count != entry->operand_count || (out == Py_None) == (entry->make_result == Py_None)) return false;
    if (driver.current_context(&context) || (uintptr_t)context != entry->context) return false;
    // A captured graph must keep the launches alive, which Python sees to. The default stream is never captured.
    if (stream && (driver.is_capturing(stream, &is_capturing) || is_capturing)) return false;
    for (const Hazard *hazard = entry->hazards; hazard < entry->hazards + entry->hazard_count; hazard++) {
        const long long gap = (long long)(call->addresses[call->operand_count] - call->addresses[hazard->position]);
        if (hazard->low < gap && gap < hazard->high) return false;
    }
    return true;
}

static PyObject *launch_on(const Entry *entry, Call *call, PyObject *out, PyObject *stream_number) {
    void *stream = PyLong_AsVoidPtr(stream_number);
    if (PyErr_Occurred()) return NULL;
    if (!is_ordinary(entry, call, out, stream)) Py_RETURN_NONE;
    uintptr_t *destination = &call->addresses[call->operand_count], *workspace = destination + 1;
    *workspace = 0;
    PyObject *scratch = entry->make_scratch == Py_None ? Py_NewRef(Py_None) : allocate(entry->make_scratch, stream_number, workspace);
    PyObject *result = !scratch ? NULL : out != Py_None ? Py_NewRef(out) : allocate(entry->make_result, stream_number, destination);
    if (!result && PyErr_ExceptionMatches(PyExc_MemoryError)) {  // Python may find a way that needs less.
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    } else if (result && !run_records(entry->records, call->addresses, call->operand_count + 2, stream)) {
        Py_CLEAR(result);
    } else if (result && out != Py_None) {
        PyObject *answer = PyObject_CallFunctionObjArgs(entry->note_written, out, out, stream_number, NULL);
        if (!answer) Py_CLEAR(result);
        Py_XDECREF(answer);
    }
    Py_XDECREF(scratch);
    return result;
}

PyObject *run_entry(PyObject *self, Call *call, PyObject *operands, PyObject *out) {
    Entry *entry = (Entry *)self;
    if (entry->calls >= entry->limit) Py_RETURN_NONE;
    PyObject *result = NULL, *stream;
    if (entry->function) {
        result = PyObject_CallObject(entry->function, operands);
    } else if ((stream = PyObject_CallFunctionObjArgs(entry->current_stream, entry->device, NULL))) {
        result = launch_on(entry, call, out, stream);
        Py_DECREF(stream);
    }
    entry->calls += result && result != Py_None;
    return result;
}

static PyMemberDef members[] = {
    {"calls", T_LONGLONG, offsetof(Entry, calls), READONLY, NULL},
    {"limit", T_LONGLONG, offsetof(Entry, limit), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, (void *)free_entry}, {Py_tp_members, members}, {0, NULL}};

PyType_Spec entry_spec = {
    "tensorops.native._call_path.Entry", sizeof(Entry), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
