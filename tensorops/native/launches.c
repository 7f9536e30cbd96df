// Launch records: kernels and cuBLAS's products, which start from here, and any other, which Python starts.
#include "call_path.h"

#include <string.h>

enum { MAX_PLACES = 64, MAX_PARAMETER_BYTES = 4096, SCALARS_BYTES = 48, DEFAULT_ALGORITHM = -1 };

typedef struct { Py_ssize_t base; long long offset; } Place;

typedef struct {
    unsigned long long function;
    unsigned blocks, threads, shared_bytes;
    int overlaps_predecessor;
    const char *shape;
    Py_ssize_t shape_bytes;
} KernelLaunch;

typedef struct {
    int op_a, op_b, m, n, k, input_type, output_type, lda, ldb, ldc, count, compute;
    long long strides[3];
    unsigned long long one, zero, workspace_bytes;
} GemmLaunch;

struct Record {
    enum { END, KERNEL, GEMM, IN_PYTHON } kind;
    PyObject *function;  // for a product it gives this thread's handle; otherwise it takes the bases and the stream
    union { KernelLaunch kernel; GemmLaunch gemm; };
    Py_ssize_t place_count;
    Place *places;
};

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

static bool refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

static bool read_details(Record *record, const char *kind, PyObject *details) {
    if (!strcmp(kind, "kernel")) {
        KernelLaunch *k = &record->kernel;
        record->kind = KERNEL;
        if (!PyArg_ParseTuple(details, "KIIIpy#", &k->function, &k->blocks, &k->threads, &k->shared_bytes,
                              &k->overlaps_predecessor, &k->shape, &k->shape_bytes))
            return false;
        return SCALARS_BYTES + 8 * record->place_count + k->shape_bytes <= MAX_PARAMETER_BYTES || refuse("too many arguments");
    }
    if (!strcmp(kind, "gemm")) {
        GemmLaunch *g = &record->gemm;
        record->kind = GEMM;
        if (!cublas.gemm || record->place_count != 4) return refuse("a product needs cuBLAS, three tensors and a workspace");
        return PyArg_ParseTuple(details, "Oiiiiiiiiiiii(LLL)KKK", &record->function, &g->op_a, &g->op_b, &g->m, &g->n, &g->k,
                                &g->input_type, &g->output_type, &g->lda, &g->ldb, &g->ldc, &g->count, &g->compute,
                                &g->strides[0], &g->strides[1], &g->strides[2], &g->one, &g->zero, &g->workspace_bytes);
    }
    record->kind = IN_PYTHON;
    return PyArg_ParseTuple(details, "O", &record->function);
}

// Each is described as its kind, its places, and the details of that kind.
static bool read_record(Record *record, PyObject *described, Py_ssize_t base_count) {
    const char *kind;
    PyObject *places, *details;
    if (!PyArg_ParseTuple(described, "sO!O!", &kind, &PyTuple_Type, &places, &PyTuple_Type, &details)) return false;
    if ((record->place_count = PyTuple_Size(places)) > MAX_PLACES) return refuse("too many tensors");
    for (Py_ssize_t n = 0; n < record->place_count; n++) {
        Place *place = &record->places[n];
        if (!PyArg_Parse(PyTuple_GetItem(places, n), "(nL)", &place->base, &place->offset)) return false;
        place->base += place->base < 0 ? base_count : 0;
        if (place->base < 0 || place->base >= base_count) return refuse("a place counts from no array");
    }
    return read_details(record, kind, details);
}

Record *read_records(PyObject *described, Py_ssize_t base_count) {
    const Py_ssize_t count = PyTuple_Size(described);
    size_t place_count = 0;
    for (Py_ssize_t n = 0; n < count; n++) {
        PyObject *places = PyTuple_GetItem(PyTuple_GetItem(described, n), 1);
        if (!places || PyTuple_Size(places) < 0) return NULL;
        place_count += (size_t)PyTuple_Size(places);
    }
    // One block holds the records, a last one that is all zeros, and then their places.
    Record *records = PyMem_Calloc(1, ((size_t)count + 1) * sizeof(Record) + place_count * sizeof(Place));
    if (!records) return (Record *)PyErr_NoMemory();
    Place *places = (Place *)(records + count + 1);
    for (Py_ssize_t n = 0; n < count; places += records[n++].place_count) {
        records[n].places = places;
        if (!read_record(&records[n], PyTuple_GetItem(described, n), base_count)) {
            PyMem_Free(records);
            return NULL;
        }
    }
    return records;
}

static bool is_success(int status, PyObject *failure) {
    if (status) Py_XDECREF(PyObject_CallFunction(failure, "i", status));
    return !status;
}

static bool start_kernel(const Record *record, void *const *addresses, void *stream) {
    const KernelLaunch *k = &record->kernel;
    _Alignas(16) char block[MAX_PARAMETER_BYTES];
    const size_t address_bytes = (size_t)record->place_count * sizeof(void *);
    memset(block, 0, SCALARS_BYTES);
    memcpy(block + SCALARS_BYTES, addresses, address_bytes);
    memcpy(block + SCALARS_BYTES + address_bytes, k->shape, (size_t)k->shape_bytes);
    LaunchAttribute overlap = {OVERLAP_PREDECESSOR, {.flag = 1}};
    const LaunchConfiguration configuration = {
        {k->blocks, 1, 1}, {k->threads, 1, 1}, k->shared_bytes, stream, &overlap, k->overlaps_predecessor ? 1 : 0};
    void *parameters[] = {block};
    int status;
    Py_BEGIN_ALLOW_THREADS  // A launch waits while the GPU's queue is full.
    status = driver.launch(&configuration, (void *)(uintptr_t)k->function, parameters, NULL);
    Py_END_ALLOW_THREADS
    return is_success(status, driver_failure);
}

static bool start_gemm(const Record *record, void *const *addresses, void *stream) {
    const GemmLaunch *g = &record->gemm;
    PyObject *number = PyObject_CallNoArgs(record->function);
    void *handle = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    if (PyErr_Occurred()) return false;
    void *a = addresses[0], *b = addresses[1], *c = addresses[2], *one = (void *)(uintptr_t)g->one, *zero = (void *)(uintptr_t)g->zero;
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

static bool start_in_python(const Record *record, const uintptr_t *bases, Py_ssize_t base_count, void *stream) {
    PyObject *list = PyList_New(base_count);
    for (Py_ssize_t n = 0; list && n < base_count; n++) {
        PyObject *base = PyLong_FromUnsignedLongLong(bases[n]);
        if (!base || PyList_SetItem(list, n, base)) Py_CLEAR(list);
    }
    PyObject *answer = list ? PyObject_CallFunction(record->function, "NK", list, (unsigned long long)(uintptr_t)stream) : NULL;
    Py_XDECREF(answer);
    return answer != NULL;
}

bool run_records(const Record *records, const uintptr_t *bases, Py_ssize_t base_count, void *stream) {
    for (const Record *record = records; record->kind != END; record++) {
        void *addresses[MAX_PLACES];
        for (Py_ssize_t n = 0; n < record->place_count; n++)
            addresses[n] = (void *)(bases[record->places[n].base] + (uintptr_t)record->places[n].offset);
        const bool is_started = record->kind == KERNEL ? start_kernel(record, addresses, stream)
                                : record->kind == GEMM ? start_gemm(record, addresses, stream)
                                                       : start_in_python(record, bases, base_count, stream);
        if (!is_started) return false;
    }
    return true;
}
