// An entry runs calls: through a Python function of the operands, or by a script of launches on a GPU.
// A script is for one set of extents, unless formulas rewrite its words for each call's.
#include "call_path.h"

#include <string.h>
#include <structmember.h>

// As calls/scripts.py writes it. The result's extents and strides follow, then the hazards, and then the records.
typedef struct { int64_t operand_count, workspace_bytes, rank, hazard_count, rest[]; } Script;
// out meets an operand if its address minus the operand's lies strictly between `low` and `high`.
typedef struct { int64_t position, low, high; } Hazard;
// How often one set of extents has come to an entry with formulas.
typedef struct { uint32_t tag, calls; } Tally;
enum { TALLY_BITS = 7 };

typedef struct {
    PyObject_HEAD
    long long calls, limit;  // from `limit` calls on, Python takes them again
    PyObject *function;
    PyObject *given;  // the arguments that made a launch entry; the objects below are borrowed from it
    PyObject *device, *current_stream, *make_workspace, *make_result, *note_written, *functions;
    unsigned long long context;
    int64_t *words;  // a copy of the script and the formulas, which is aligned
    Words script;
    Formulas formulas;
    long long most_repeats;  // extents that come more often than this go to Python, for a binding of their own
    Tally *tallies;
} Entry;

PyTypeObject *entry_type;

static Entry *new_entry(void) {
    Entry *entry = (Entry *)PyType_GenericAlloc(entry_type, 0);
    if (entry) entry->limit = LLONG_MAX;
    return entry;
}

static void free_entry(PyObject *self) {
    Entry *entry = (Entry *)self;
    PyMem_Free(entry->words);
    PyMem_Free(entry->tallies);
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

static const Hazard *hazards_of(const Script *script) { return (const Hazard *)(script->rest + 2 * script->rank); }

static Words records_of(const Script *script, Py_ssize_t words) {
    const int64_t *first = (const int64_t *)(hazards_of(script) + script->hazard_count);
    return (Words){first, (const int64_t *)script + words - first};
}

static bool is_script(const Entry *entry) {
    const Script *script = (const Script *)entry->script.at;
    const Py_ssize_t room = entry->script.count - 4;
    if (room < 0 || script->operand_count < 0 || script->operand_count > MAX_OPERANDS || script->rank < 0 || script->rank > room ||
        script->hazard_count < 0 || script->hazard_count > room || 2 * script->rank + 3 * script->hazard_count > room)
        return false;
    for (int64_t n = 0; n < script->hazard_count; n++)
        if (hazards_of(script)[n].position < 0 || hazards_of(script)[n].position >= script->operand_count) return false;
    return are_records(records_of(script, entry->script.count), script->operand_count + 2, PyTuple_Size(entry->functions));
}

static bool read_launch_entry(Entry *e) {
    const char *given[4];
    Py_ssize_t bytes[4];
    PyObject *held;
    if (!PyArg_ParseTuple(e->given, "OKOOOOO!y#y#y#y#LO", &e->device, &e->context, &e->current_stream, &e->make_workspace,
                          &e->make_result, &e->note_written, &PyTuple_Type, &e->functions, &given[0], &bytes[0], &given[1],
                          &bytes[1], &given[2], &bytes[2], &given[3], &bytes[3], &e->most_repeats, &held))
        return false;
    e->words = PyMem_Malloc((size_t)(bytes[0] + bytes[1] + bytes[2] + bytes[3]) + 1);
    e->tallies = PyMem_Calloc(bytes[1] ? 1 << TALLY_BITS : 1, sizeof(Tally));
    if (!e->words || !e->tallies) return PyErr_NoMemory() != NULL;
    Words *parts[] = {&e->script, &e->formulas.registers, &e->formulas.lines, &e->formulas.patches};
    int64_t *next = e->words;
    for (int n = 0; n < 4; next += parts[n++]->count)
        *parts[n] = (Words){memcpy(next, given[n], (size_t)bytes[n] / 8 * 8), bytes[n] / 8};
    if (driver.launch && is_script(e) && are_sound(&e->formulas, e->script.count)) return true;
    PyErr_SetString(PyExc_ValueError, "an entry needs the driver, and a well-formed script");
    return false;
}

PyObject *launch_entry(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Entry *entry = new_entry();
    if (!entry) return NULL;
    entry->given = Py_NewRef(arguments);
    if (!read_launch_entry(entry)) Py_CLEAR(entry);
    return (PyObject *)entry;
}

static PyObject *tuple_of(const int64_t *numbers, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t n = 0; tuple && n < count; n++) {
        PyObject *number = PyLong_FromLongLong(numbers[n]);
        if (!number || PyTuple_SetItem(tuple, n, number)) Py_CLEAR(tuple);
    }
    return tuple;
}

// An allocator is a function of a shape, strides and a type; that type; and the error for too little memory.
// After that error it gives None, and Python finds a way that needs less, or says why not.
static PyObject *allocate(PyObject *allocator, const int64_t *extents_then_strides, Py_ssize_t rank, uintptr_t *address) {
    PyObject *shape = tuple_of(extents_then_strides, rank), *strides = shape ? tuple_of(extents_then_strides + rank, rank) : NULL;
    PyObject *type = strides ? PyTuple_GetItem(allocator, 1) : NULL;
    PyObject *array = type ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(allocator, 0), shape, strides, type, NULL) : NULL;
    if (array && !read_address(array, address)) Py_CLEAR(array);
    PyObject *shortage = array || !type ? NULL : PyTuple_GetItem(allocator, 2);
    if (shortage && PyErr_ExceptionMatches(shortage)) {
        PyErr_Clear();
        array = Py_NewRef(Py_None);
    }
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return array;
}

static bool is_ordinary(const Entry *entry, const Script *script, const Call *call, PyObject *out, void *stream) {
    void *context = NULL;
    int is_capturing = 0;
    if (call->operand_count != script->operand_count || (out == Py_None) == (entry->make_result == Py_None)) return false;
    if (driver.current_context(&context) || (uintptr_t)context != entry->context) return false;
    // A captured graph must keep the launches alive, which Python sees to. The default stream is never captured.
    if (stream && (driver.is_capturing(stream, &is_capturing) || is_capturing)) return false;
    for (const Hazard *hazard = hazards_of(script); hazard < hazards_of(script) + script->hazard_count; hazard++) {
        const int64_t gap = (int64_t)(call->addresses[call->operand_count] - call->addresses[hazard->position]);
        if (hazard->low < gap && gap < hazard->high) return false;
    }
    return true;
}

static PyObject *launch_on(const Entry *entry, const Script *script, Call *call, PyObject *out, PyObject *stream_number) {
    void *stream = PyLong_AsVoidPtr(stream_number);
    if (PyErr_Occurred()) return NULL;
    if (!is_ordinary(entry, script, call, out, stream)) return Py_NewRef(Py_None);
    uintptr_t *destination = &call->addresses[call->operand_count], *address = destination + 1;
    const int64_t bytes[] = {script->workspace_bytes, 1};
    *address = 0;
    PyObject *workspace = bytes[0] ? allocate(entry->make_workspace, bytes, 1, address) : PyTuple_New(0);
    if (!workspace || workspace == Py_None) return workspace;
    PyObject *result = out != Py_None ? Py_NewRef(out) : allocate(entry->make_result, script->rest, script->rank, destination);
    const Words records = records_of(script, entry->script.count);
    if (result && result != Py_None && !run_records(records, entry->functions, call->addresses, call->operand_count + 2, stream)) {
        Py_CLEAR(result);
    } else if (result && out != Py_None) {
        PyObject *answer = PyObject_CallFunctionObjArgs(entry->note_written, out, out, stream_number, NULL);
        if (!answer) Py_CLEAR(result);
        Py_XDECREF(answer);
    }
    Py_XDECREF(workspace);
    return result;
}

static PyObject *launch(const Entry *entry, const int64_t *script, Call *call, PyObject *out) {
    PyObject *stream = PyObject_CallFunctionObjArgs(entry->current_stream, entry->device, NULL);
    PyObject *result = stream ? launch_on(entry, (const Script *)script, call, out, stream) : NULL;
    Py_XDECREF(stream);
    return result;
}

// Extents that share a place in the table take it from each other, so rare ones never count as frequent.
static bool is_frequent(Entry *entry, const Call *call) {
    uint64_t hash = 0;
    for (Py_ssize_t n = 0; n < call->number_count; n++) hash = (hash ^ hash >> 29 ^ (uint64_t)call->numbers[n]) * 0x9E3779B97F4A7C15u;
    Tally *tally = &entry->tallies[hash >> (64 - TALLY_BITS)];
    if (tally->tag != (uint32_t)(hash >> 16)) *tally = (Tally){(uint32_t)(hash >> 16), 0};
    if (tally->calls >= entry->most_repeats) return true;
    tally->calls++;
    return false;
}

static PyObject *launch_by_formulas(Entry *entry, Call *call, PyObject *out, bool only_asks) {
    int64_t *script = PyMem_Malloc((size_t)(entry->script.count + entry->formulas.registers.count) * sizeof(int64_t));
    if (!script) return PyErr_NoMemory();
    int64_t *registers = script + entry->script.count;
    PyObject *result;
    if (!evaluate(&entry->formulas, call, registers)) {
        result = Py_NewRef(Py_NotImplemented);
    } else if (only_asks || is_frequent(entry, call)) {
        result = Py_NewRef(Py_None);
    } else {
        memcpy(script, entry->script.at, (size_t)entry->script.count * sizeof(int64_t));
        apply_patches(&entry->formulas, registers, script);
        result = launch(entry, script, call, out);
    }
    PyMem_Free(script);
    return result;
}

PyObject *run_entry(PyObject *self, Call *call, PyObject *operands, PyObject *out, bool only_asks) {
    Entry *entry = (Entry *)self;
    if (entry->calls >= entry->limit) return Py_NewRef(Py_None);
    PyObject *result = entry->formulas.registers.count ? launch_by_formulas(entry, call, out, only_asks)
                       : only_asks                     ? Py_NewRef(Py_None)
                       : entry->function               ? PyObject_CallObject(entry->function, operands)
                                                       : launch(entry, entry->script.at, call, out);
    entry->calls += result && result != Py_None && result != Py_NotImplemented;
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
