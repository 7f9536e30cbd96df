// The call path: from a call's arrays to a signature, from that to an entry, and from the entry to its launches.
// It decides nothing. Python makes the entries, and takes every call for which there is none.
#pragma once
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

// In some releases' headers this macro takes no reference, and a build with those would crash Python 3.11.
#undef Py_RETURN_NONE

#include "foreign.h"

// A call has one room for each ROOM_ARRAYS operands, with space for so many bytes of its look and so many numbers.
enum { MAX_OPERANDS = 16384, MAX_RESULTS = 64, ROOM_ARRAYS = 64, ROOM_LOOK_BYTES = 4096, ROOM_NUMBERS = 1024 };
enum { ROOM_PLACES = 2 * ROOM_ARRAYS, ROOM_ADDRESSES = ROOM_ARRAYS + MAX_RESULTS + 1 };
enum { ROOM_WORDS = ROOM_ADDRESSES + 2 * ROOM_NUMBERS + ROOM_PLACES / 4 + ROOM_LOOK_BYTES / 8 };

// module.c
// The arguments of each function that reads a call.
enum { CALL_KEY, OPERANDS, OUT, GIVEN_ALPHA, GIVEN_BETA, IGNORES_AUTOCAST, LAST, ARGUMENT_COUNT };
// The last argument is a table. Gives the result, or None if Python must take the call.
PyObject *run_call(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

// front.c
PyObject *new_front_type(void);
PyObject *set_call_behind(PyObject *module, PyObject *arguments);

// scalars.c
enum { UNSCALED, ALPHA, ALPHA_AND_BETA };
enum { SCALARS_BYTES = 32 };

typedef struct {
    PyObject *given[2];  // alpha and beta, borrowed
    char scaling, kind;  // the kind is 'i', 'f' or 'c', whichever holds both
    int64_t whole[2];
    double real[2], imaginary[2];
} Scalars;

// False for anything but Python's numbers.
bool read_scalars(Scalars *scalars, PyObject *alpha, PyObject *beta);
// A type is its kind, plus 256 times its bytes. calls/scripts.py writes it so.
bool is_scalar_type(int64_t type);
bool scalars_fit(const Scalars *scalars, int64_t type);
void pack_scalars(const Scalars *scalars, int64_t type, char *target);

// signatures.c
typedef struct {
    uintptr_t *addresses;  // the operands', the results' and the workspace's
    Py_ssize_t operand_count, look_bytes, number_count, rooms;
    bool is_launchable;  // PyTorch need not see it
    bool has_tensors;
    Scalars scalars;
    int64_t *numbers;  // each array's extents, and then its strides in bytes
    char *look;  // all else, with the extents' sizes in bits; the numbers fit behind it
    uint16_t *places;  // a hash table: for each address, one more than the position of the first array that has it
    int64_t *heap, room[ROOM_WORDS];  // a lone room lies here, which saves an allocation
} Call;

// False if the call is not for this path. An exception is then set if Python code has raised one, as a signal's
// handler may. The scalars must have been read and the heap be NULL. Either way, end_call must follow.
bool read_call(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast);
void end_call(Call *call);

// arrays.c
enum { MAX_RANK = 64 };

typedef struct {
    uintptr_t address;
    int64_t rank, itemsize, extents[MAX_RANK], strides[MAX_RANK];  // the strides count bytes
    bool is_on_host, is_tensor, wants_gradient;
    int16_t look[8];  // the framework, the device, the type, and whatever else a binding depends on
} Array;

bool intern_names(void);
// False as for read_call.
bool read_array(Array *array, PyObject *object, bool is_written);
// For a fresh array. False with an exception set if it has no address.
bool read_address(PyObject *object, uintptr_t *address);
// These tell of PyTorch's state. They give a number for the look, or -1 if Python must take the call.
int64_t torch_modes(bool ignores_autocast);
int64_t torch_settings(void);
bool is_torch_profiling(void);
// Calls a function of no arguments. An error counts as true.
bool is_true(PyObject *question);
PyObject *know_numpy(PyObject *module, PyObject *types);
PyObject *know_torch(PyObject *module, PyObject *arguments);
PyObject *know_cupy(PyObject *module, PyObject *type);

// The path keeps one reference to each object that it is told of.
static inline void keep(PyObject **place, PyObject *value) {
    PyObject *old = *place;
    *place = Py_NewRef(value);
    Py_XDECREF(old);
}

// Words are 64-bit integers that lie in a bytes object.
typedef struct { const int64_t *at; Py_ssize_t count; } Words;

// formulas.c
typedef struct { Words registers, lines, patches; } Formulas;

bool are_sound(const Formulas *formulas, Py_ssize_t script_words);
// Computes the registers for a call. False if its numbers fail a guard.
bool evaluate(const Formulas *formulas, const Call *call, int64_t *registers);
void apply_patches(const Formulas *formulas, const int64_t *registers, int64_t *script);

// launches.c
extern Driver driver;
PyObject *know_driver(PyObject *module, PyObject *arguments);
PyObject *know_cublas(PyObject *module, PyObject *arguments);
PyObject *know_loops(PyObject *module, PyObject *address);
bool are_records(Words records, Py_ssize_t base_count, Py_ssize_t function_count);
bool run_records(Words records, PyObject *functions, const Call *call, Py_ssize_t base_count, void *stream);

// entries.c
extern PyType_Spec entry_spec;
extern PyTypeObject *entry_type;
PyObject *function_entry(PyObject *module, PyObject *function);
PyObject *launch_entry(PyObject *module, PyObject *arguments);
// Borrowed. It is None for an entry that calls a function.
PyObject *executable_of(PyObject *entry);
// The result; None if Python must take the call after all; NotImplemented if the call fails the entry's guards;
// or NULL with an exception. With `only_asks` nothing runs, and the answer is one of None and NotImplemented.
PyObject *run_entry(PyObject *entry, Call *call, PyObject *operands, PyObject *out, bool only_asks);
