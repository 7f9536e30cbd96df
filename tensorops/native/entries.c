// An entry runs calls: through a Python function of the operands, or by a script of launches.
// A script is for one set of extents, unless formulas rewrite its words for each call's.
#include "call_path.h"

#include <string.h>
#include <structmember.h>

// As calls/scripts.py writes it. For each fresh result there follow its rank, extents and strides; and then the records.
typedef struct { int64_t operand_count, workspace_bytes, scalar_type, result_words, results[]; } Script;
enum { HEAD_WORDS = sizeof(Script) / sizeof(int64_t) };
// An allocator is a function of a shape, strides and a type; that type; the error for too little memory;
// and None, or a function that turns the filled array into what the user gets.
enum { MAKE, TYPE, SHORTAGE, FINISH, ALLOCATOR_SIZE };
// How often one set of extents has come to an entry with formulas.
typedef struct { uint32_t tag, calls; } Tally;
enum { TALLY_BITS = 7 };

typedef struct {
    PyObject_HEAD
    long long calls, limit;  // from `limit` calls on, Python takes them again
    PyObject *function;
    PyObject *given;  // the arguments that made a launch entry; the objects below are borrowed from it
    PyObject *device, *current_stream, *workspace_allocator, *note_written, *functions, *executable;
    PyObject *allocators;  // one for each result, or none if the call has out
    unsigned long long context;  // 0 on the CPU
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

static Words records_of(const Script *script, Py_ssize_t words) {
    return (Words){script->results + script->result_words, words - HEAD_WORDS - script->result_words};
}

static Py_ssize_t base_count(const Entry *entry, const Script *script) {
    const Py_ssize_t fresh = PyTuple_Size(entry->allocators);
    return script->operand_count + (fresh ? fresh : 1) + 1;
}

static bool is_allocator(PyObject *object) { return PyTuple_Check(object) && PyTuple_Size(object) == ALLOCATOR_SIZE; }

static bool is_script(const Entry *entry) {
    const Script *script = (const Script *)entry->script.at;
    const Py_ssize_t room = entry->script.count - HEAD_WORDS, fresh = PyTuple_Size(entry->allocators);
    if (room < 0 || script->operand_count < 0 || script->operand_count > MAX_OPERANDS || script->result_words < 0 ||
        script->result_words > room || fresh > MAX_RESULTS || !is_allocator(entry->workspace_allocator))
        return false;
    int64_t at = 0;
    for (Py_ssize_t n = 0; n < fresh; n++) {
        if (at >= script->result_words || script->results[at] < 0 || script->results[at] > room) return false;
        if (!is_allocator(PyTuple_GetItem(entry->allocators, n))) return false;
        at += 1 + 2 * script->results[at];
    }
    return at == script->result_words &&
           are_records(records_of(script, entry->script.count), base_count(entry, script), PyTuple_Size(entry->functions));
}

static bool read_launch_entry(Entry *e) {
    const char *given[4];
    Py_ssize_t bytes[4];
    if (!PyArg_ParseTuple(e->given, "OKOOO!OO!y#y#y#y#LO", &e->device, &e->context, &e->current_stream, &e->workspace_allocator,
                          &PyTuple_Type, &e->allocators, &e->note_written, &PyTuple_Type, &e->functions, &given[0], &bytes[0], &given[1],
                          &bytes[1], &given[2], &bytes[2], &given[3], &bytes[3], &e->most_repeats, &e->executable))
        return false;
    e->words = PyMem_Malloc((size_t)(bytes[0] + bytes[1] + bytes[2] + bytes[3]) + 1);
    e->tallies = PyMem_Calloc(bytes[1] ? 1 << TALLY_BITS : 1, sizeof(Tally));
    if (!e->words || !e->tallies) return PyErr_NoMemory() != NULL;
    Words *parts[] = {&e->script, &e->formulas.registers, &e->formulas.lines, &e->formulas.patches};
    int64_t *next = e->words;
    for (int n = 0; n < 4; next += parts[n++]->count)
        *parts[n] = (Words){memcpy(next, given[n], (size_t)bytes[n] / 8 * 8), bytes[n] / 8};
    if ((!e->context || driver.launch) && is_script(e) && are_sound(&e->formulas, e->script.count)) return true;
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

// With too little memory it gives None. Python then finds a way that needs less, or says why not.
static PyObject *allocate(PyObject *allocator, const int64_t *rank_extents_strides, uintptr_t *address) {
    const int64_t rank = rank_extents_strides[0], *extents = rank_extents_strides + 1;
    PyObject *shape = tuple_of(extents, rank), *strides = shape ? tuple_of(extents + rank, rank) : NULL;
    PyObject *make = PyTuple_GetItem(allocator, MAKE), *type = PyTuple_GetItem(allocator, TYPE);
    PyObject *array = strides ? PyObject_CallFunctionObjArgs(make, shape, strides, type, NULL) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    if (array && !read_address(array, address)) Py_CLEAR(array);
    if (array || !PyErr_ExceptionMatches(PyTuple_GetItem(allocator, SHORTAGE))) return array;
    PyErr_Clear();
    return Py_NewRef(Py_None);
}

static bool is_made(PyObject *object) { return object && object != Py_None; }

// A tuple of the fresh results and then the workspace; None; or NULL with an exception.
static PyObject *allocate_all(const Entry *entry, const Script *script, Call *call) {
    const Py_ssize_t fresh = PyTuple_Size(entry->allocators);
    const int64_t bytes[] = {1, script->workspace_bytes, 1}, *sizes = script->results;
    uintptr_t *workspace = &call->addresses[base_count(entry, script) - 1];
    *workspace = 0;
    PyObject *arrays = PyTuple_New(fresh + (script->workspace_bytes > 0));
    for (Py_ssize_t n = 0; is_made(arrays) && n < fresh + (script->workspace_bytes > 0); n++) {
        PyObject *array = n < fresh ? allocate(PyTuple_GetItem(entry->allocators, n), sizes, &call->addresses[call->operand_count + n])
                                    : allocate(entry->workspace_allocator, bytes, workspace);
        if (n < fresh) sizes += 1 + 2 * sizes[0];
        if (is_made(array)) {
            PyTuple_SetItem(arrays, n, array);
        } else {
            Py_DECREF(arrays);
            arrays = array;
        }
    }
    return arrays;
}

static PyObject *finished(const Entry *entry, PyObject *arrays, Py_ssize_t n) {
    PyObject *finish = PyTuple_GetItem(PyTuple_GetItem(entry->allocators, n), FINISH), *array = PyTuple_GetItem(arrays, n);
    return finish == Py_None ? Py_NewRef(array) : PyObject_CallFunctionObjArgs(finish, array, NULL);
}

// What the user gets: out, the one result, or a tuple of several.
static PyObject *answer_of(const Entry *entry, PyObject *arrays, PyObject *out, PyObject *stream_number) {
    const Py_ssize_t fresh = PyTuple_Size(entry->allocators);
    if (fresh == 1) return finished(entry, arrays, 0);
    if (!fresh) {
        if (entry->note_written == Py_None) return Py_NewRef(out);
        PyObject *nothing = PyObject_CallFunctionObjArgs(entry->note_written, out, out, stream_number, NULL);
        Py_XDECREF(nothing);
        return nothing ? Py_NewRef(out) : NULL;
    }
    PyObject *results = PyTuple_New(fresh);
    for (Py_ssize_t n = 0; results && n < fresh; n++) {
        PyObject *result = finished(entry, arrays, n);
        if (!result || PyTuple_SetItem(results, n, result)) Py_CLEAR(results);
    }
    return results;
}

static bool is_ordinary(const Entry *entry, const Script *script, const Call *call, PyObject *out, void *stream) {
    void *context = NULL;
    int is_capturing = 0;
    if (call->operand_count != script->operand_count || (out == Py_None) != (PyTuple_Size(entry->allocators) > 0)) return false;
    if (call->scalars.scaling && !scalars_fit(&call->scalars, script->scalar_type)) return false;
    if (!entry->context) return true;
    if (driver.current_context(&context) || (uintptr_t)context != entry->context) return false;
    // A captured graph must keep the launches alive, which Python sees to. The default stream is never captured.
    return !stream || !(driver.is_capturing(stream, &is_capturing) || is_capturing);
}

static PyObject *launch_on(const Entry *entry, const Script *script, Call *call, PyObject *out, PyObject *stream_number) {
    void *stream = PyLong_AsVoidPtr(stream_number);
    if (PyErr_Occurred()) return NULL;
    if (!is_ordinary(entry, script, call, out, stream)) return Py_NewRef(Py_None);
    PyObject *arrays = allocate_all(entry, script, call);
    if (!is_made(arrays)) return arrays;
    const bool has_run = run_records(records_of(script, entry->script.count), entry->functions, call, base_count(entry, script), stream);
    PyObject *answer = has_run ? answer_of(entry, arrays, out, stream_number) : NULL;
    Py_DECREF(arrays);
    return answer;
}

static PyObject *launch(const Entry *entry, const int64_t *script, Call *call, PyObject *out) {
    PyObject *stream = entry->context ? PyObject_CallFunctionObjArgs(entry->current_stream, entry->device, NULL) : PyLong_FromLong(0);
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

PyObject *executable_of(PyObject *self) { return ((Entry *)self)->function ? Py_None : ((Entry *)self)->executable; }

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
