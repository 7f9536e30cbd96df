// A call's signature: bytes that are equal for two calls only if one entry serves both.
#include "call_path.h"

#include <stdlib.h>
#include <string.h>

// With fewer operands than this, no two steps can be the same.
enum { FEWEST_TO_SHARE = 4, LOW_ADDRESS_BITS = 15 };

static struct { PyObject *type; Py_ssize_t most_elements; } numpy;
static struct {
    PyObject *type, *parameter_type, *capsule, *is_deterministic, *is_grad_enabled, *is_autocasting, *watchers;
    const ExchangeTable *exchange;
} torch;
static PyObject *cupy_type;
static struct { PyObject *torch, *requires_grad, *is_neg, *is_conj, *data, *ptr, *device_id, *shape, *strides, *dtype, *num; } names;

bool intern_names(void) {
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    return INTERN(torch) && INTERN(requires_grad) && INTERN(is_neg) && INTERN(is_conj) && INTERN(data) && INTERN(ptr) &&
           INTERN(device_id) && INTERN(shape) && INTERN(strides) && INTERN(dtype) && INTERN(num);
}

static void keep(PyObject **place, PyObject *value) {
    PyObject *old = *place;
    *place = Py_NewRef(value);
    Py_XDECREF(old);
}

PyObject *know_numpy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type;
    if (!PyArg_ParseTuple(arguments, "On", &type, &numpy.most_elements)) return NULL;
    keep(&numpy.type, type);
    Py_RETURN_NONE;
}

PyObject *know_cupy(PyObject *Py_UNUSED(module), PyObject *type) {
    keep(&cupy_type, type);
    Py_RETURN_NONE;
}

PyObject *know_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type, *parameter_type, *capsule, *is_deterministic, *is_grad_enabled, *is_autocasting, *watchers;
    if (!PyArg_ParseTuple(arguments, "OOOOOOO!", &type, &parameter_type, &capsule, &is_deterministic, &is_grad_enabled,
                          &is_autocasting, &PyTuple_Type, &watchers))
        return NULL;
    const ExchangeTable *exchange = NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    torch.exchange = exchange && exchange->major == DLPACK_MAJOR && exchange->view ? exchange : NULL;
    keep(&torch.capsule, capsule);
    keep(&torch.is_deterministic, is_deterministic);
    keep(&torch.is_grad_enabled, is_grad_enabled);
    keep(&torch.is_autocasting, is_autocasting);
    keep(&torch.watchers, watchers);
    keep(&torch.parameter_type, parameter_type);
    keep(&torch.type, type);
    return PyBool_FromLong(torch.exchange != NULL);
}

static bool add(Call *call, const void *bytes, size_t count) {
    if (count > (size_t)(MAX_SIGNATURE_BYTES - call->length)) return false;
    if (count) memcpy(call->signature + call->length, bytes, count);
    call->length += (Py_ssize_t)count;
    return true;
}

static bool add_number(Call *call, int64_t number) { return add(call, &number, sizeof number); }

static bool add_text(Call *call, const char *text) { return add(call, text ? text : "", text ? strlen(text) + 1 : 1); }

// These two take over the reference. An error counts as true, and as -1.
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

// A small array's extents are left out, since its entry takes any.
static bool read_numpy(Call *call, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)) return false;
    const char look[] = {'n', (char)view.ndim, (char)PyBuffer_IsContiguous(&view, 'C'), (char)PyBuffer_IsContiguous(&view, 'F')};
    const bool is_read = view.len <= numpy.most_elements * view.itemsize && add(call, look, sizeof look) && add_text(call, view.format);
    PyBuffer_Release(&view);
    return is_read;
}

static bool read_torch(Call *call, PyObject *tensor, uintptr_t *address) {
    TensorView view;
    if (!torch.exchange || torch.exchange->view(tensor, &view) || view.device_type != DLPACK_CUDA || !view.data) return false;
    *address = (uintptr_t)view.data + view.byte_offset;
    const size_t bytes = (size_t)view.rank * sizeof(int64_t);
    const int32_t look[] = {'t', view.rank, view.device_id, view.type_code, view.type_bits, (int32_t)(*address & LOW_ADDRESS_BITS)};
    // The view points into the tensor, so it is copied before any Python code can run.
    if (!add(call, look, sizeof look) || (bytes && !view.strides) || !add(call, view.shape, bytes) || !add(call, view.strides, bytes))
        return false;
    if (truth_of(PyObject_GetAttr(tensor, names.requires_grad)) && truth_of(PyObject_CallNoArgs(torch.is_grad_enabled))) return false;
    if (truth_of(PyObject_CallMethodObjArgs(tensor, names.is_neg, NULL))) return false;
    return view.type_code != DLPACK_COMPLEX || add_number(call, truth_of(PyObject_CallMethodObjArgs(tensor, names.is_conj, NULL)));
}

static bool add_numbers(Call *call, PyObject *array, PyObject *name) {
    PyObject *numbers = PyObject_GetAttr(array, name);
    const Py_ssize_t count = numbers ? PyTuple_Size(numbers) : -1;
    bool is_read = count >= 0 && add_number(call, count);
    for (Py_ssize_t n = 0; is_read && n < count; n++) is_read = add_number(call, PyLong_AsLongLong(PyTuple_GetItem(numbers, n)));
    Py_XDECREF(numbers);
    return is_read;
}

static bool read_cupy(Call *call, PyObject *array, uintptr_t *address) {
    PyObject *data = PyObject_GetAttr(array, names.data), *dtype = data ? PyObject_GetAttr(array, names.dtype) : NULL;
    bool is_read = dtype != NULL;
    if (is_read) {
        *address = (uintptr_t)number_of(PyObject_GetAttr(data, names.ptr));
        is_read = add_text(call, "c") && add_number(call, (int64_t)(*address & LOW_ADDRESS_BITS)) &&
                  add_number(call, number_of(PyObject_GetAttr(data, names.device_id))) &&
                  add_number(call, number_of(PyObject_GetAttr(dtype, names.num))) &&
                  add_numbers(call, array, names.shape) && add_numbers(call, array, names.strides);
    }
    Py_XDECREF(data);
    Py_XDECREF(dtype);
    return is_read;
}

static bool is_watched(bool ignores_autocast) {
    for (Py_ssize_t n = 0; n < PyTuple_Size(torch.watchers); n++)
        if (truth_of(PyObject_CallNoArgs(PyTuple_GetItem(torch.watchers, n)))) return true;
    return !ignores_autocast && truth_of(PyObject_CallNoArgs(torch.is_autocasting));
}

// What a call depends on besides its arguments.
static bool read_settings(Call *call) {
    if (!torch.type && PyDict_GetItem(PyImport_GetModuleDict(), names.torch)) return false;
    return add_text(call, getenv("TENSOROPS_DEVICE")) && add_text(call, getenv("TENSOROPS_DETERMINISTIC")) &&
           add_number(call, torch.type ? truth_of(PyObject_CallNoArgs(torch.is_deterministic)) : 0);
}

static bool read_arrays(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast) {
    const Py_ssize_t count = call->operand_count;
    bool has_tensors = false;
    for (Py_ssize_t n = 0; n < count + (out != Py_None); n++) {
        PyObject *array = n < count ? PyTuple_GetItem(operands, n) : out, *type = (PyObject *)Py_TYPE(array);
        uintptr_t *address = &call->addresses[n];
        *address = 0;
        if (type == numpy.type) {
            if (out != Py_None || !read_numpy(call, array)) return false;
        } else if (type == torch.type || type == torch.parameter_type) {
            if (!has_tensors && is_watched(ignores_autocast)) return false;
            has_tensors = true;
            if (!read_torch(call, array, address)) return false;
        } else if (type != cupy_type || !read_cupy(call, array, address)) {
            return false;
        }
        if (count >= FEWEST_TO_SHARE) {  // A binding may count on one array standing in several places.
            char first = 0;
            while (call->addresses[(int)first] != *address) first++;
            if (!add(call, &first, 1)) return false;
        }
    }
    return add_number(call, count);
}

bool read_call(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast) {
    if (!PyTuple_Check(operands)) return false;
    call->operand_count = PyTuple_Size(operands);
    call->length = 0;
    const bool is_read = call->operand_count <= MAX_ARRAYS && read_arrays(call, operands, out, ignores_autocast) && read_settings(call);
    if (!PyErr_Occurred()) return is_read;
    // The Python dispatcher meets the same trouble, and says what it is. An interrupt must not be lost, though.
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    PyErr_Clear();
    return false;
}
