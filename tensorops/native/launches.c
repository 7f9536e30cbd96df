// Launch records: kernels, cuBLAS's products and the CPU's loops, which start from here, and any other, which Python starts.
#include "call_path.h"

#include <string.h>

enum { KERNEL, GEMM, LOOPS, IN_PYTHON };
// A kernel's parameters begin with the addresses of scalars that lie on the device, and then their values.
enum { MAX_PLACES = 64, MAX_PARAMETER_BYTES = 4096, TAG_BYTES = 16, HEAD_BYTES = TAG_BYTES + SCALARS_BYTES };
enum { DEFAULT_ALGORITHM = -1 };

// As calls/scripts.py writes them. A record's places follow its head, and then come the details of its kind.
typedef struct { int64_t base, offset; } Place;
typedef struct {
    int64_t kind, words, function, place_count;
    int64_t scalar_type;  // in which the launch takes the call's scalars, or 0 if it has its own
    char scalars[SCALARS_BYTES];
    Place places[];
} Record;
typedef struct { int64_t function, blocks, threads, shared_bytes, overlaps_predecessor, shape_bytes, shape[]; } Kernel;
typedef struct {
    int64_t op_a, op_b, m, n, k, input_type, output_type, lda, ldb, ldc, count, compute, strides[3], scalar_bytes, workspace_bytes;
} Gemm;
typedef struct { int64_t vector_bytes, has_threads, is_brief, neutral, program[]; } Loops;

static RunLoops *run_loops;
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
    keep(failure, given);
    return true;
}

PyObject *know_driver(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return read_functions(&driver, sizeof driver, arguments, &driver_failure) ? Py_NewRef(Py_None) : NULL;
}

PyObject *know_cublas(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return read_functions(&cublas, sizeof cublas, arguments, &cublas_failure) ? Py_NewRef(Py_None) : NULL;
}

PyObject *know_loops(PyObject *Py_UNUSED(module), PyObject *address) {
    void *function = PyLong_AsVoidPtr(address);
    memcpy(&run_loops, &function, sizeof function);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static const void *details_of(const Record *record) { return record->places + record->place_count; }

static bool is_record(const Record *record, Py_ssize_t base_count, Py_ssize_t function_count) {
    if (record->place_count < 0 || record->place_count > MAX_PLACES) return false;
    if (record->scalar_type && !is_scalar_type(record->scalar_type)) return false;
    const int64_t detail_bytes = 8 * record->words - (int64_t)sizeof(Record) - record->place_count * (int64_t)sizeof(Place);
    if (detail_bytes < 0) return false;
    for (int64_t n = 0; n < record->place_count; n++)
        if (record->places[n].base < 0 || record->places[n].base >= base_count) return false;
    if (record->kind == KERNEL) {
        const Kernel *kernel = details_of(record);
        const int64_t room = detail_bytes - (int64_t)sizeof(Kernel);
        return room >= 0 && kernel->shape_bytes >= 0 && kernel->shape_bytes <= room &&
               HEAD_BYTES + 8 * record->place_count + kernel->shape_bytes <= MAX_PARAMETER_BYTES;
    }
    if (record->function < 0 || record->function >= function_count) return false;
    if (record->kind == LOOPS) return run_loops && detail_bytes > (int64_t)sizeof(Loops);
    return record->kind == IN_PYTHON || (record->kind == GEMM && cublas.gemm && record->place_count == 4 && detail_bytes == sizeof(Gemm));
}

bool are_records(Words records, Py_ssize_t base_count, Py_ssize_t function_count) {
    for (const int64_t *at = records.at, *end = at + records.count; at < end; at += ((const Record *)at)->words) {
        const Record *record = (const Record *)at;
        const int64_t least = sizeof(Record) / sizeof *at;
        if (end - at < least || record->words < least || record->words > end - at || !is_record(record, base_count, function_count)) return false;
    }
    return true;
}

static bool is_success(int status, PyObject *failure) {
    if (status) Py_XDECREF(PyObject_CallFunction(failure, "i", status));
    return !status;
}

static bool start_kernel(const Record *record, void *const *addresses, const char *scalars, void *stream) {
    const Kernel *k = details_of(record);
    _Alignas(16) char block[MAX_PARAMETER_BYTES];
    const size_t address_bytes = (size_t)record->place_count * sizeof(void *);
    memset(block, 0, TAG_BYTES);
    memcpy(block + TAG_BYTES, scalars, SCALARS_BYTES);
    memcpy(block + HEAD_BYTES, addresses, address_bytes);
    memcpy(block + HEAD_BYTES + address_bytes, k->shape, (size_t)k->shape_bytes);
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

static bool start_gemm(const Gemm *g, PyObject *thread_handle, void *const *addresses, const char *scalars, void *stream) {
    PyObject *number = PyObject_CallNoArgs(thread_handle);
    void *handle = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    if (PyErr_Occurred()) return false;
    void *a = addresses[0], *b = addresses[1], *c = addresses[2];
    const char *alpha = scalars, *beta = scalars + g->scalar_bytes;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = cublas.set_stream(handle, stream);  // It drops the workspace, so that is set second.
    if (!status) status = cublas.set_workspace(handle, addresses[3], (size_t)g->workspace_bytes);
    if (!status && g->count == 1)
        status = cublas.gemm(handle, g->op_a, g->op_b, g->m, g->n, g->k, alpha, a, g->input_type, g->lda, b, g->input_type, g->ldb,
                             beta, c, g->output_type, g->ldc, g->compute, DEFAULT_ALGORITHM);
    else if (!status)
        status = cublas.gemm_strided(handle, g->op_a, g->op_b, g->m, g->n, g->k, alpha, a, g->input_type, g->lda, g->strides[0],
                                     b, g->input_type, g->ldb, g->strides[1], beta, c, g->output_type, g->ldc, g->strides[2],
                                     g->count, g->compute, DEFAULT_ALGORITHM);
    Py_END_ALLOW_THREADS
    return is_success(status, cublas_failure);
}

// `team` gives the number of threads, their cores as the bits of a bytes object, and the way to OpenMP's threads.
static bool start_loops(const Record *record, PyObject *team, void **addresses, const char *scalars) {
    const Loops *loops = details_of(record);
    int threads = 1;
    const char *cores = "";
    Py_ssize_t core_bytes = 0;
    unsigned long long parallel = 0;
    PyObject *answer = loops->has_threads ? PyObject_CallNoArgs(team) : NULL;
    if (loops->has_threads && (!answer || !PyArg_ParseTuple(answer, "iy#K", &threads, &cores, &core_bytes, &parallel))) {
        Py_XDECREF(answer);
        return false;
    }
    addresses[record->place_count] = (void *)loops->neutral;
    // Taking the interpreter's lock back from another thread can take milliseconds.
    PyThreadState *state = loops->is_brief ? NULL : PyEval_SaveThread();
    const bool has_run =
        run_loops(loops->vector_bytes, loops->program, (char *const *)addresses, scalars, threads, cores, core_bytes, parallel);
    if (state) PyEval_RestoreThread(state);
    Py_XDECREF(answer);
    return has_run || PyErr_NoMemory();
}

static bool start_in_python(PyObject *function, const Call *call, Py_ssize_t base_count, void *stream) {
    PyObject *list = PyList_New(base_count), *const *scalars = call->scalars.given;
    for (Py_ssize_t n = 0; list && n < base_count; n++) {
        PyObject *base = PyLong_FromUnsignedLongLong(call->addresses[n]);
        if (!base || PyList_SetItem(list, n, base)) Py_CLEAR(list);
    }
    PyObject *answer = list ? PyObject_CallFunction(function, "NKOO", list, (unsigned long long)(uintptr_t)stream, scalars[0], scalars[1]) : NULL;
    Py_XDECREF(answer);
    return answer != NULL;
}

bool run_records(Words records, PyObject *functions, const Call *call, Py_ssize_t base_count, void *stream) {
    for (const int64_t *at = records.at; at < records.at + records.count; at += ((const Record *)at)->words) {
        const Record *record = (const Record *)at;
        void *addresses[MAX_PLACES + 1];
        for (int64_t n = 0; n < record->place_count; n++)
            addresses[n] = (void *)(call->addresses[record->places[n].base] + (uintptr_t)record->places[n].offset);
        _Alignas(16) char scalars[SCALARS_BYTES];
        memcpy(scalars, record->scalars, sizeof scalars);
        if (record->scalar_type) pack_scalars(&call->scalars, record->scalar_type, scalars);
        PyObject *function = record->kind == KERNEL ? NULL : PyTuple_GetItem(functions, record->function);
        const bool is_started = record->kind == KERNEL  ? start_kernel(record, addresses, scalars, stream)
                                : record->kind == GEMM  ? start_gemm(details_of(record), function, addresses, scalars, stream)
                                : record->kind == LOOPS ? start_loops(record, function, addresses, scalars)
                                                        : start_in_python(function, call, base_count, stream);
        if (!is_started) return false;
    }
    return true;
}
