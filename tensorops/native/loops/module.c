// The module of the CPU's loops. engines/cpu/ is its one user, and makes every choice.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "loops.h"

enum { MOST_ADDRESSES = 65 };

// NULL if the processor lacks vectors of that size.
static const Loops *loops_for(long vector_bytes) {
#ifdef __x86_64__
    // Every processor with these two also has F16C, which older compilers cannot ask about.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (vector_bytes == 64 && has_avx2 && has_avx512) return &avx512_loops;
    if (vector_bytes == 32 && has_avx2) return &avx2_loops;
#endif
    return vector_bytes == 16 ? &portable_loops : NULL;
}

// It needs no interpreter. The call path has its address, and native/foreign.h its type.
static bool run_program(long vector_bytes, const void *program, char *const *addresses, const char *scalars, int threads,
                        const char *core_bits, size_t core_bytes, uintptr_t parallel) {
    const Call call = {loops_for(vector_bytes), program, addresses, scalars};
    Cores cores = {{0}};
    memcpy(cores.bits, core_bits, (size_t)least((Word)core_bytes, sizeof cores.bits));
    return run_on_team(&call, threads, &cores, (Parallel *)parallel);
}

// Takes the bytes of a vector, a program, a tuple of addresses, alpha and beta as bytes, the most threads,
// their cores as the bits of a bytes object, and the address of a Parallel or zero.
static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    if (count != 7) return PyErr_Format(PyExc_TypeError, "run takes seven arguments");
    char *addresses[MOST_ADDRESSES];
    const long vector_bytes = PyLong_AsLong(arguments[0]), threads = PyLong_AsLong(arguments[4]);
    const char *program = PyBytes_AsString(arguments[1]), *scalars = PyBytes_AsString(arguments[3]);
    const char *core_bits = PyBytes_AsString(arguments[5]);
    const Py_ssize_t address_count = PyTuple_Size(arguments[2]), core_bytes = PyBytes_Size(arguments[5]);
    const uintptr_t parallel = (uintptr_t)PyLong_AsVoidPtr(arguments[6]);
    for (Py_ssize_t n = 0; n < least(address_count, MOST_ADDRESSES); n++)
        addresses[n] = PyLong_AsVoidPtr(PyTuple_GetItem(arguments[2], n));
    if (PyErr_Occurred()) return NULL;
    if (!loops_for(vector_bytes)) return PyErr_Format(PyExc_ValueError, "this processor has no vectors of %ld bytes", vector_bytes);
    if (address_count > MOST_ADDRESSES)
        return PyErr_Format(PyExc_ValueError, "a program takes at most %d addresses", MOST_ADDRESSES);
    PyThreadState *state = PyEval_SaveThread();
    const bool has_run = run_program(vector_bytes, program, addresses, scalars, (int)threads, core_bits, (size_t)core_bytes, parallel);
    PyEval_RestoreThread(state);
    return has_run ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *address(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyLong_FromUnsignedLongLong((uintptr_t)run_program);
}

static bool append(PyObject *list, PyObject *item) {
    const bool is_done = list && item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return is_done;
}

// Three lists: the sizes of vector that run here, and the names of the arithmetics and of the conversions.
static PyObject *contents(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *sizes = PyList_New(0), *arithmetics = PyList_New(0), *conversions = PyList_New(0);
    bool is_whole = true;
    for (long bytes = 16; is_whole && loops_for(bytes); bytes *= 2) is_whole = append(sizes, PyLong_FromLong(bytes));
    for (const Arithmetic *const *own = portable_loops.arithmetics; is_whole && *own; own++)
        is_whole = append(arithmetics, PyUnicode_FromString((*own)->name));
    for (const Conversion *own = portable_loops.conversions; is_whole && own->name; own++)
        is_whole = append(conversions, PyUnicode_FromString(own->name));
    PyObject *all = is_whole ? PyTuple_Pack(3, sizes, arithmetics, conversions) : NULL;
    Py_XDECREF(sizes);
    Py_XDECREF(arithmetics);
    Py_XDECREF(conversions);
    return all;
}

static PyMethodDef functions[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"address", address, METH_NOARGS, NULL},
    {"contents", contents, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorops.native._cpu_loops", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__cpu_loops(void) {
    PyObject *module = set_up_team() ? PyModule_Create(&definition) : PyErr_NoMemory();
    if (module && PyModule_AddIntMacro(module, RECORD_VERSION)) Py_CLEAR(module);
    return module;
}
