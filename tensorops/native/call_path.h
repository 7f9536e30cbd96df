// The call path: from a call's arrays to a signature, from that to an entry, and from the entry to its launches.
// It decides nothing. Python makes the entries, and takes every call for which there is none.
#pragma once
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "foreign.h"

enum { MAX_ARRAYS = 64, MAX_SIGNATURE_BYTES = 8192 };

// signatures.c
typedef struct {
    uintptr_t addresses[MAX_ARRAYS + 2];  // the operands', the result's and the workspace's
    Py_ssize_t operand_count, length;
    char signature[MAX_SIGNATURE_BYTES];
} Call;

bool intern_names(void);
// False if the call is not for this path. It leaves no exception set.
bool read_call(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast);
PyObject *know_numpy(PyObject *module, PyObject *arguments);
PyObject *know_torch(PyObject *module, PyObject *arguments);
PyObject *know_cupy(PyObject *module, PyObject *type);

// launches.c
typedef struct Record Record;

extern Driver driver;
PyObject *know_driver(PyObject *module, PyObject *arguments);
PyObject *know_cublas(PyObject *module, PyObject *arguments);
// The records borrow from `described`, which must outlive them. Free them with PyMem_Free.
Record *read_records(PyObject *described, Py_ssize_t base_count);
bool run_records(const Record *records, const uintptr_t *bases, Py_ssize_t base_count, void *stream);

// entries.c
extern PyType_Spec entry_spec;
extern PyTypeObject *entry_type;
PyObject *function_entry(PyObject *module, PyObject *function);
PyObject *launch_entry(PyObject *module, PyObject *arguments);
// The result; None if Python must take the call after all; or NULL with an exception.
PyObject *run_entry(PyObject *entry, Call *call, PyObject *operands, PyObject *out);
