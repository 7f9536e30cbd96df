// Reading the arrays of NumPy, PyTorch and CuPy, and PyTorch's state.
#include "call_path.h"

#include <string.h>

enum { FULL_ALIGNMENT = 16 };

// ndarray, and a set of those subclasses that only carry tags.
static struct { PyObject *type, *tagged_types; } numpy;
static struct {
    PyObject *type, *parameter_type, *capsule, *watchers;
    PyObject *is_deterministic, *is_grad_enabled, *is_inference_mode, *is_autocasting, *autocast_state, *is_profiling;
    const ExchangeTable *exchange;
} torch;
static PyObject *cupy_type;

#define EACH_NAME(DO)                                                                                             \
    DO(torch) DO(requires_grad) DO(is_neg) DO(is_conj) DO(is_inference) DO(untyped_storage) DO(nbytes) DO(resizable) \
    DO(storage_offset) DO(base) DO(data) DO(ptr) DO(device_id) DO(shape) DO(strides) DO(dtype) DO(num) DO(itemsize)
#define DECLARE(name) PyObject *name;
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name)) &&

static struct { EACH_NAME(DECLARE) } names;

bool intern_names(void) { return EACH_NAME(INTERN) true; }

PyObject *know_numpy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type, *tagged_types;
    if (!PyArg_ParseTuple(arguments, "OO!", &type, &PySet_Type, &tagged_types)) return NULL;
    keep(&numpy.tagged_types, tagged_types);
    keep(&numpy.type, type);
    return Py_NewRef(Py_None);
}

PyObject *know_cupy(PyObject *Py_UNUSED(module), PyObject *type) {
    keep(&cupy_type, type);
    return Py_NewRef(Py_None);
}

PyObject *know_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject **places[] = {&torch.capsule,           &torch.watchers,       &torch.is_deterministic, &torch.is_grad_enabled,
                           &torch.is_inference_mode, &torch.is_autocasting, &torch.autocast_state,   &torch.is_profiling,
                           &torch.parameter_type,    &torch.type};
    const Py_ssize_t count = sizeof places / sizeof *places;
    if (PyTuple_Size(arguments) != count || !PyTuple_Check(PyTuple_GetItem(arguments, 1)))
        return PyErr_Format(PyExc_TypeError, "know_torch takes %zd arguments, of which the second is a tuple", count);
    PyObject *capsule = PyTuple_GetItem(arguments, 0);
    const ExchangeTable *exchange = NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    torch.exchange = exchange && exchange->major == DLPACK_MAJOR && exchange->view ? exchange : NULL;
    for (Py_ssize_t n = 0; n < count; n++) keep(places[n], PyTuple_GetItem(arguments, n));
    return PyBool_FromLong(torch.exchange != NULL);
}

// `truth_of` and `number_of` take over the reference. An error counts as true, and as -1.
static int truth_of(PyObject *value) {
    const int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return truth;
}

static int64_t number_of(PyObject *value) {
    const int64_t number = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

// These three call nothing once there is an error.
bool is_true(PyObject *question) { return PyErr_Occurred() || truth_of(PyObject_CallNoArgs(question)); }
static PyObject *get(PyObject *object, PyObject *name) { return PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name); }
static PyObject *ask(PyObject *object, PyObject *method) {
    return PyErr_Occurred() ? NULL : PyObject_CallMethodObjArgs(object, method, NULL);
}

// For an error that no Python code has raised. The dispatcher meets the same trouble, and says what it is.
static bool left_to_python(void) {
    PyErr_Clear();
    return false;
}

// The CPU's loops need no more than a number's own alignment.
static int16_t misalignment(const Array *array) {
    const uintptr_t unit = array->is_on_host && array->itemsize < FULL_ALIGNMENT ? array->itemsize : FULL_ALIGNMENT;
    return (int16_t)(array->address & (unit - 1));
}

static bool is_numpy(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == numpy.type || (numpy.type && PySet_Contains(numpy.tagged_types, type) == 1);
}

// Memory from elsewhere may lie in a file, where it can overlap an operand at another address.
static bool is_allocated_by_numpy(PyObject *object) {
    PyObject *base = get(object, names.base);
    const bool is_own = base && (base == Py_None || (is_numpy(base) && is_allocated_by_numpy(base)));
    Py_XDECREF(base);
    return is_own;
}

static bool read_numpy(Array *array, PyObject *object, bool is_written) {
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO)) return left_to_python();
    const size_t format_bytes = strlen(view.format);
    const bool is_read = view.len > 0 && view.ndim <= MAX_RANK && format_bytes <= 4 && !(is_written && view.readonly);
    if (is_read) {
        array->address = (uintptr_t)view.buf, array->rank = view.ndim, array->itemsize = view.itemsize;
        for (int n = 0; n < view.ndim; n++) array->extents[n] = view.shape[n], array->strides[n] = view.strides[n];
        array->is_on_host = true;
        array->look[0] = 'n';
        // numpy.einsum's result is in Fortran's order if its operands are.
        array->look[2] = (int16_t)(2 * PyBuffer_IsContiguous(&view, 'C') + PyBuffer_IsContiguous(&view, 'F'));
        memcpy(&array->look[3], view.format, format_bytes);
    }
    PyBuffer_Release(&view);
    return is_read && (!is_written || is_allocated_by_numpy(object));
}

// Sharded training frees the storage under its views. A storage that cannot be resized may lie in a file.
static bool has_sound_storage(const Array *array, PyObject *tensor, bool is_written) {
    int64_t end = (number_of(ask(tensor, names.storage_offset)) + 1) * array->itemsize;
    for (int n = 0; n < array->rank; n++) end += (array->extents[n] - 1) * array->strides[n];
    PyObject *storage = ask(tensor, names.untyped_storage);
    const bool is_sound = storage && end <= number_of(ask(storage, names.nbytes)) &&
                          (!is_written || !array->is_on_host || truth_of(ask(storage, names.resizable)));
    Py_XDECREF(storage);
    return is_sound;
}

static bool read_torch(Array *array, PyObject *tensor, bool is_written) {
    TensorView view;
    if (!torch.exchange || torch.exchange->view(tensor, &view)) return left_to_python();
    if (!view.data || view.rank > MAX_RANK || (view.rank && !view.strides) || view.type_bits < 8) return false;
    // The view points into the tensor, so it is read before any Python code can run.
    array->address = (uintptr_t)view.data + view.byte_offset, array->rank = view.rank, array->itemsize = view.type_bits / 8;
    for (int n = 0; n < view.rank; n++) array->extents[n] = view.shape[n], array->strides[n] = view.strides[n] * array->itemsize;
    array->is_tensor = true, array->is_on_host = view.device_type != DLPACK_CUDA;
    if (truth_of(ask(tensor, names.is_neg)) || !has_sound_storage(array, tensor, is_written)) return false;
    if (is_written && truth_of(ask(tensor, names.is_inference)) && !is_true(torch.is_inference_mode)) return false;
    array->wants_gradient = truth_of(get(tensor, names.requires_grad)) && is_true(torch.is_grad_enabled);
    const bool is_conjugated = view.type_code == DLPACK_COMPLEX && truth_of(ask(tensor, names.is_conj));
    const int16_t look[] = {'t', 0, view.device_type, view.device_id, view.type_code, view.type_bits, array->wants_gradient, is_conjugated};
    memcpy(array->look, look, sizeof look);
    return true;
}

// Gives how many there are, or -1.
static int64_t read_numbers(PyObject *object, PyObject *name, int64_t *numbers) {
    PyObject *tuple = get(object, name);
    const Py_ssize_t count = tuple ? PyTuple_Size(tuple) : -1;
    for (Py_ssize_t n = 0; n < count && n < MAX_RANK; n++) numbers[n] = PyLong_AsLongLong(PyTuple_GetItem(tuple, n));
    Py_XDECREF(tuple);
    return count <= MAX_RANK ? count : -1;
}

static bool read_cupy(Array *array, PyObject *object) {
    PyObject *data = get(object, names.data), *dtype = get(object, names.dtype);
    array->address = (uintptr_t)number_of(get(data, names.ptr));
    array->itemsize = number_of(get(dtype, names.itemsize));
    array->look[0] = 'c';
    array->look[2] = (int16_t)number_of(get(data, names.device_id));
    array->look[3] = (int16_t)number_of(get(dtype, names.num));
    Py_XDECREF(data);
    Py_XDECREF(dtype);
    array->rank = read_numbers(object, names.shape, array->extents);
    return array->rank >= 0 && read_numbers(object, names.strides, array->strides) == array->rank;
}

bool read_array(Array *array, PyObject *object, bool is_written) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    array->is_on_host = array->is_tensor = array->wants_gradient = false;
    memset(array->look, 0, sizeof array->look);
    const bool is_read = type == torch.type || type == torch.parameter_type ? read_torch(array, object, is_written)
                         : type == cupy_type                                ? read_cupy(array, object)
                                                                            : is_numpy(object) && read_numpy(array, object, is_written);
    if (!is_read || PyErr_Occurred()) return false;
    array->look[1] = (int16_t)(array->rank * FULL_ALIGNMENT + misalignment(array));
    return true;
}

bool read_address(PyObject *object, uintptr_t *address) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type == torch.type && torch.exchange) {
        TensorView view;
        if (torch.exchange->view(object, &view)) return false;
        *address = (uintptr_t)view.data + view.byte_offset;
    } else if (type == numpy.type) {
        Py_buffer view;
        if (PyObject_GetBuffer(object, &view, PyBUF_STRIDES)) return false;
        *address = (uintptr_t)view.buf;
        PyBuffer_Release(&view);
    } else {
        PyObject *data = get(object, names.data);
        *address = (uintptr_t)number_of(get(data, names.ptr));
        Py_XDECREF(data);
    }
    return !PyErr_Occurred();
}

// Python takes a call that PyTorch is recording or transforming. The number is 0 unless autocast must see the call.
int64_t torch_modes(bool ignores_autocast) {
    for (Py_ssize_t n = 0; n < PyTuple_Size(torch.watchers); n++)
        if (is_true(PyTuple_GetItem(torch.watchers, n))) return -1;
    if (ignores_autocast || !is_true(torch.is_autocasting)) return 0;
    return PyErr_Occurred() ? -1 : 1 + number_of(PyObject_CallNoArgs(torch.autocast_state));
}

// Once PyTorch is imported, Python must tell of it before the next call.
int64_t torch_settings(void) {
    if (torch.type) return is_true(torch.is_deterministic);
    return PyDict_GetItem(PyImport_GetModuleDict(), names.torch) ? -1 : 0;
}

bool is_torch_profiling(void) { return is_true(torch.is_profiling); }
