// Launch records: kernels and cuBLAS's products, which start from here, and any other, which Python starts.
#include "call_path.h"

#include <string.h>

enum { KERNEL, GEMM, IN_PYTHON };
enum { MAX_PLACES = 64, MAX_PARAMETER_BYTES = 4096, SCALARS_BYTES = 48, DEFAULT_ALGORITHM = -1 };

// As calls/scripts.py writes them. A record's places follow its head, and then come the details of its kind.
typedef struct { int64_t base, offset; } Place;
typedef struct { int64_t kind, words, function, place_count; Place places[]; } Record;
typedef struct { int64_t function, blocks, threads, shared_bytes, overlaps_predecessor, shape_bytes, shape[]; } Kernel;
typedef struct {
    int64_t op_a, op_b, m, n, k, input_type, output_type, lda, ldb, ldc, count, compute, strides[3], one, zero, workspace_bytes;
} Gemm;

Driver driver;
static Cublas cublas;
// Each takes a status, and raises its error.
static PyObject *driver_failure, *cublas_failure;

// C has no cast from a number to a function that every compiler accepts quietly.
static bool read_functions(void *table, size_t bytes, PyObject *arguments, PyObject **failure) {
    PyObject *addresses, *given;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &addresses, &given)) return false;
    void *functions[4];
    for (size_t n = 0; n < bytes / sizeof(void *); n++) {
        PyObject *address = PyTuple_GetItem(addresses, (Py_ssize_t)n);
        if (!address || (!(functions[n] = PyLong_AsVoidPtr(address)) && PyErr_Occurred())) return false;
    }
    memcpy(table, functions, bytes);
    PyObject *old = *failure;
    *failure = Py_NewRef(given);
    Py_XDECREF(old);
    return true;
}

PyObject *know_driver(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return read_functions(&driver, sizeof driver, arguments, &driver_failure) ? Py_NewRef(Py_None) : NULL;
}

PyObject *know_cublas(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return read_functions(&cublas, sizeof cublas, arguments, &cublas_failure) ? Py_NewRef(Py_None) : NULL;
}

static const void *details_of(const Record *record) { return record->places + record->place_count; }

static bool is_record(const Record *record, Py_ssize_t base_count, Py_ssize_t function_count) {
    if (record->place_count < 0 || record->place_count > MAX_PLACES) return false;
    const int64_t detail_bytes = 8 * record->words - (int64_t)sizeof(Record) - record->place_count * (int64_t)sizeof(Place);
    if (detail_bytes < 0) return false;
    for (int64_t n = 0; n < record->place_count; n++)
        if (record->places[n].base < 0 || record->places[n].base >= base_count) return false;
    if (record->kind == KERNEL) {
        const Kernel *kernel = details_of(record);
        const int64_t room = detail_bytes - (int64_t)sizeof(Kernel);
        return room >= 0 && kernel->shape_bytes >= 0 && kernel->shape_bytes <= room &&
               SCALARS_BYTES + 8 * record->place_count + kernel->shape_bytes <= MAX_PARAMETER_BYTES;
    }
    if (record->function < 0 || record->function >= function_count) return false;
    return record->kind == IN_PYTHON || (record->kind == GEMM && cublas.gemm && record->place_count == 4 && detail_bytes == sizeof(Gemm));
}

bool are_records(Words records, Py_ssize_t base_count, Py_ssize_t function_count) {
    for (const int64_t *at = records.at, *end = at + records.count; at < end; at += ((const Record *)at)->words) {
        const Record *record = (const Record *)at;
        if (end - at < 4 || record->words < 4 || record->words > end - at || !is_record(record, base_count, function_count)) return false;
    }
    return true;
}

static bool is_success(int status, PyObject *failure) {
    if (status) Py_XDECREF(PyObject_CallFunction(failure, "i", status));
    return !status;
}

static bool start_kernel(const Record *record, void *const *addresses, void *stream) {
    const Kernel *k = details_of(record);
    _Alignas(16) char block[MAX_PARAMETER_BYTES];
    const size_t address_bytes = (size_t)record->place_count * sizeof(void *);
    memset(block, 0, SCALARS_BYTES);
    memcpy(block + SCALARS_BYTES, addresses, address_bytes);
    memcpy(block + SCALARS_BYTES + address_bytes, k->shape, (size_t)k->shape_bytes);
    LaunchAttribute overlap = {OVERLAP_PREDECESSOR, {.flag = 1}};
    const LaunchConfiguration configuration = {
        {k->blocks, 1, 1}, {k->threads, 1, 1}, k->shared_bytes, stream, &overlap, k->overlaps_predecessor};
    void *parameters[] = {block};
    int status;
    Py_BEGIN_ALLOW_THREADS  // A launch waits while the GPU's queue is full.
    status = driver.launch(&configuration, (void *)k->function, parameters, NULL);
    Py_END_ALLOW_THREADS
    return is_success(status, driver_failure);
}

static bool start_gemm(const Gemm *g, PyObject *thread_handle, void *const *addresses, void *stream) {
    PyObject *number = PyObject_CallNoArgs(thread_handle);
    void *handle = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    if (PyErr_Occurred()) return false;
    void *a = addresses[0], *b = addresses[1], *c = addresses[2], *one = (void *)g->one, *zero = (void *)g->zero;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = cublas.set_stream(handle, stream);  // It drops the workspace, so that is set second.
    if (!status) status = cublas.set_workspace(handle, addresses[3], (size_t)g->workspace_bytes);
    if (!status && g->count == 1)
        status = cublas.gemm(handle, g->op_a, g->op_b, g->m, g->n, g->k, one, a, g->input_type, g->lda, b, g->input_type, g->ldb,
                             zero, c, g->output_type, g->ldc, g->compute, DEFAULT_ALGORITHM);
    else if (!status)
        status = cublas.gemm_strided(handle, g->op_a, g->op_b, g->m, g->n, g->k, one, a, g->input_type, g->lda, g->strides[0],
                                     b, g->input_type, g->ldb, g->strides[1], zero, c, g->output_type, g->ldc, g->strides[2],
                                     g->count, g->compute, DEFAULT_ALGORITHM);
    Py_END_ALLOW_THREADS
    return is_success(status, cublas_failure);
}

static bool start_in_python(PyObject *function, const uintptr_t *bases, Py_ssize_t base_count, void *stream) {
    PyObject *list = PyList_New(base_count);
    for (Py_ssize_t n = 0; list && n < base_count; n++) {
        PyObject *base = PyLong_FromUnsignedLongLong(bases[n]);
        if (!base || PyList_SetItem(list, n, base)) Py_CLEAR(list);
    }
    PyObject *answer = list ? PyObject_CallFunction(function, "NK", list, (unsigned long long)(uintptr_t)stream) : NULL;
    Py_XDECREF(answer);
    return answer != NULL;
}

bool run_records(Words records, PyObject *functions, const uintptr_t *bases, Py_ssize_t base_count, void *stream) {
    for (const int64_t *at = records.at; at < records.at + records.count; at += ((const Record *)at)->words) {
        const Record *record = (const Record *)at;
        void *addresses[MAX_PLACES];
        for (int64_t n = 0; n < record->place_count; n++)
            addresses[n] = (void *)(bases[record->places[n].base] + (uintptr_t)record->places[n].offset);
        PyObject *function = record->kind == KERNEL ? NULL : PyTuple_GetItem(functions, record->function);
        const bool is_started = record->kind == KERNEL ? start_kernel(record, addresses, stream)
                                : record->kind == GEMM ? start_gemm(details_of(record), function, addresses, stream)
                                                       : start_in_python(function, bases, base_count, stream);
        if (!is_started) return false;
    }
    return true;
}
