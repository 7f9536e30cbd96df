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
enum { MAX_OPERANDS = 16384, ROOM_ARRAYS = 64, ROOM_LOOK_BYTES = 4096, ROOM_NUMBERS = 1024, ROOM_PLACES = 2 * ROOM_ARRAYS };
enum { ROOM_WORDS = ROOM_ARRAYS + 2 + 2 * ROOM_NUMBERS + ROOM_PLACES / 4 + ROOM_LOOK_BYTES / 8 };

// signatures.c
typedef struct {
    uintptr_t *addresses;  // the operands', the result's and the workspace's
    Py_ssize_t operand_count, look_bytes, number_count, rooms;
    bool is_launchable;  // all its arrays are on a GPU, and PyTorch need not see it
    int64_t *numbers;  // each array's extents, and then its strides in bytes
    char *look;  // all else, with the extents' sizes in bits; the numbers fit behind it
    uint16_t *places;  // a hash table: for each address, one more than the position of the first array that has it
    int64_t *heap, room[ROOM_WORDS];  // a lone room lies here, which saves an allocation
} Call;

bool intern_names(void);
// False if the call is not for this path. An exception is then set if Python code has raised one, as a signal's
// handler may. Either way, end_call must follow.
bool read_call(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast);
void end_call(Call *call);
// Of a PyTorch or CuPy array. False with an exception set if it has none.
bool read_address(PyObject *array, uintptr_t *address);
PyObject *know_numpy(PyObject *module, PyObject *arguments);
PyObject *know_torch(PyObject *module, PyObject *arguments);
PyObject *know_cupy(PyObject *module, PyObject *type);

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
bool are_records(Words records, Py_ssize_t base_count, Py_ssize_t function_count);
bool run_records(Words records, PyObject *functions, const uintptr_t *bases, Py_ssize_t base_count, void *stream);

// entries.c
extern PyType_Spec entry_spec;
extern PyTypeObject *entry_type;
PyObject *function_entry(PyObject *module, PyObject *function);
PyObject *launch_entry(PyObject *module, PyObject *arguments);
// The result; None if Python must take the call after all; NotImplemented if the call fails the entry's guards;
// or NULL with an exception. With `only_asks` nothing runs, and the answer is one of None and NotImplemented.
PyObject *run_entry(PyObject *entry, Call *call, PyObject *operands, PyObject *out, bool only_asks);
