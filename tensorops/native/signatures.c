// A call's signature. Its look is equal for calls of one structure and like extents, and its numbers tell the rest.
#include "call_path.h"

#include <stdlib.h>
#include <string.h>

// With fewer operands than this, no two steps can be the same.
enum { FEWEST_TO_SHARE = 4, LOW_ADDRESS_BITS = 15 };

static struct { PyObject *type; Py_ssize_t most_elements; } numpy;
static struct {
    PyObject *type, *parameter_type, *capsule, *is_deterministic, *is_grad_enabled, *is_inference_mode, *is_autocasting, *autocast_state,
        *watchers;
    const ExchangeTable *exchange;
} torch;
static PyObject *cupy_type;
static struct {
    PyObject *torch, *requires_grad, *is_neg, *is_conj, *is_inference, *untyped_storage, *nbytes, *storage_offset;
    PyObject *data, *ptr, *device_id, *shape, *strides, *dtype, *num;
} names;

bool intern_names(void) {
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    return INTERN(torch) && INTERN(requires_grad) && INTERN(is_neg) && INTERN(is_conj) && INTERN(is_inference) &&
           INTERN(untyped_storage) && INTERN(nbytes) && INTERN(storage_offset) && INTERN(data) && INTERN(ptr) &&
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
    return Py_NewRef(Py_None);
}

PyObject *know_cupy(PyObject *Py_UNUSED(module), PyObject *type) {
    keep(&cupy_type, type);
    return Py_NewRef(Py_None);
}

PyObject *know_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type, *parameter_type, *capsule, *is_deterministic, *is_grad_enabled, *is_inference_mode, *is_autocasting, *autocast_state,
        *watchers;
    if (!PyArg_ParseTuple(arguments, "OOOOOOOOO!", &type, &parameter_type, &capsule, &is_deterministic, &is_grad_enabled,
                          &is_inference_mode, &is_autocasting, &autocast_state, &PyTuple_Type, &watchers))
        return NULL;
    const ExchangeTable *exchange = NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    torch.exchange = exchange && exchange->major == DLPACK_MAJOR && exchange->view ? exchange : NULL;
    keep(&torch.capsule, capsule);
    keep(&torch.is_deterministic, is_deterministic);
    keep(&torch.is_grad_enabled, is_grad_enabled);
    keep(&torch.is_inference_mode, is_inference_mode);
    keep(&torch.is_autocasting, is_autocasting);
    keep(&torch.autocast_state, autocast_state);
    keep(&torch.watchers, watchers);
    keep(&torch.parameter_type, parameter_type);
    keep(&torch.type, type);
    return PyBool_FromLong(torch.exchange != NULL);
}

static bool add(Call *call, const void *bytes, size_t count) {
    if (count >= (size_t)(call->rooms * ROOM_LOOK_BYTES - call->look_bytes)) return false;
    memcpy(call->look + call->look_bytes, bytes, count);
    call->look_bytes += (Py_ssize_t)count;
    return true;
}

static bool add_number(Call *call, int64_t number) { return add(call, &number, sizeof number); }

static bool add_text(Call *call, const char *text) { return add(call, text ? text : "", text ? strlen(text) + 1 : 1); }

// `truth_of` and `number_of` take over the reference. An error counts as true, and as -1.
static int truth_of(PyObject *value) {
    const int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return truth;
}

static bool is_true(PyObject *question) { return PyErr_Occurred() || truth_of(PyObject_CallNoArgs(question)); }

static int64_t number_of(PyObject *value) {
    const int64_t number = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

// For an error that no Python code has raised. The dispatcher meets the same trouble, and says what it is.
static bool left_to_python(void) {
    PyErr_Clear();
    return false;
}

static PyObject *ask(PyObject *object, PyObject *method) {
    return PyErr_Occurred() ? NULL : PyObject_CallMethodObjArgs(object, method, NULL);
}

// A small array's extents are left out, since its entry takes any but 0.
static bool read_numpy(Call *call, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)) return left_to_python();
    const char look[] = {(char)view.ndim, (char)PyBuffer_IsContiguous(&view, 'C'), (char)PyBuffer_IsContiguous(&view, 'F')};
    const bool is_read = view.len > 0 && view.len <= numpy.most_elements * view.itemsize && add(call, look, sizeof look) && add_text(call, view.format);
    PyBuffer_Release(&view);
    return is_read;
}

static bool add_extent(Call *call, int64_t extent) {
    const char bits = extent > 0 ? (char)(64 - __builtin_clzll((unsigned long long)extent)) : 0;
    if (call->number_count == call->rooms * ROOM_NUMBERS) return false;
    call->numbers[call->number_count++] = extent;
    return add(call, &bits, 1);
}

static bool add_stride(Call *call, int64_t stride) {
    if (call->number_count == call->rooms * ROOM_NUMBERS) return false;
    call->numbers[call->number_count++] = stride;
    return true;
}

// Sharded training frees the storage under its views.
static bool is_stored(PyObject *tensor, int64_t span, int64_t itemsize) {
    PyObject *storage = ask(tensor, names.untyped_storage);
    const int64_t bytes = storage ? number_of(ask(storage, names.nbytes)) : -1;
    Py_XDECREF(storage);
    return bytes >= 0 && (number_of(ask(tensor, names.storage_offset)) + span) * itemsize <= bytes && !PyErr_Occurred();
}

static bool read_torch(Call *call, PyObject *tensor, uintptr_t *address) {
    TensorView view;
    if (!torch.exchange || torch.exchange->view(tensor, &view)) return left_to_python();
    if (!view.data || (view.rank && !view.strides)) return false;
    *address = (uintptr_t)view.data + view.byte_offset;
    const int16_t look[] = {view.rank, view.device_type, view.device_id, view.type_code, view.type_bits, *address & LOW_ADDRESS_BITS};
    // The view points into the tensor, so it is read before any Python code can run.
    bool is_read = add(call, look, sizeof look);
    int64_t span = 1;
    for (int32_t n = 0; n < view.rank; n++) span += (view.shape[n] - 1) * view.strides[n];
    for (int32_t n = 0; is_read && n < view.rank; n++) is_read = add_extent(call, view.shape[n]);
    for (int32_t n = 0; is_read && n < view.rank; n++) is_read = add_stride(call, view.strides[n] * (view.type_bits / 8));
    if (!is_read || truth_of(ask(tensor, names.is_neg)) || !is_stored(tensor, span, view.type_bits / 8)) return false;
    const bool wants_gradient = truth_of(PyObject_GetAttr(tensor, names.requires_grad)) && is_true(torch.is_grad_enabled);
    const char marks[] = {wants_gradient, view.type_code == DLPACK_COMPLEX && truth_of(ask(tensor, names.is_conj))};
    call->is_launchable = call->is_launchable && view.device_type == DLPACK_CUDA && !wants_gradient;
    return !PyErr_Occurred() && add(call, marks, sizeof marks);
}

static bool may_be_written(PyObject *tensor) {
    return !truth_of(ask(tensor, names.is_inference)) || (is_true(torch.is_inference_mode) && !PyErr_Occurred());
}

static bool add_all(Call *call, PyObject *array, PyObject *name, bool (*add_one)(Call *, int64_t)) {
    PyObject *numbers = PyObject_GetAttr(array, name);
    const Py_ssize_t count = numbers ? PyTuple_Size(numbers) : -1;
    bool is_read = count >= 0 && add_number(call, count);
    for (Py_ssize_t n = 0; is_read && n < count; n++) is_read = add_one(call, PyLong_AsLongLong(PyTuple_GetItem(numbers, n)));
    Py_XDECREF(numbers);
    return is_read;
}

static bool read_cupy(Call *call, PyObject *array, uintptr_t *address) {
    PyObject *data = PyObject_GetAttr(array, names.data), *dtype = data ? PyObject_GetAttr(array, names.dtype) : NULL;
    bool is_read = dtype != NULL;
    if (is_read) {
        *address = (uintptr_t)number_of(PyObject_GetAttr(data, names.ptr));
        is_read = add_number(call, (int64_t)(*address & LOW_ADDRESS_BITS)) &&
                  add_number(call, number_of(PyObject_GetAttr(data, names.device_id))) &&
                  add_number(call, number_of(PyObject_GetAttr(dtype, names.num))) &&
                  add_all(call, array, names.shape, add_extent) && add_all(call, array, names.strides, add_stride);
    }
    Py_XDECREF(data);
    Py_XDECREF(dtype);
    return is_read;
}

bool read_address(PyObject *array, uintptr_t *address) {
    TensorView view;
    if ((PyObject *)Py_TYPE(array) == torch.type && torch.exchange) {
        if (torch.exchange->view(array, &view)) return false;
        *address = (uintptr_t)view.data + view.byte_offset;
        return true;
    }
    PyObject *data = PyObject_GetAttr(array, names.data);
    if (data) *address = (uintptr_t)number_of(PyObject_GetAttr(data, names.ptr));
    Py_XDECREF(data);
    return !PyErr_Occurred();
}

// False if PyTorch is recording or transforming the call.
static bool read_modes(Call *call, bool ignores_autocast) {
    for (Py_ssize_t n = 0; n < PyTuple_Size(torch.watchers); n++)
        if (is_true(PyTuple_GetItem(torch.watchers, n))) return false;
    if (ignores_autocast || !is_true(torch.is_autocasting)) return add_number(call, 0);
    call->is_launchable = false;
    return !PyErr_Occurred() && add_number(call, 1 + number_of(PyObject_CallNoArgs(torch.autocast_state)));
}

// What a call depends on besides its arguments.
static bool read_settings(Call *call) {
    if (!torch.type && PyDict_GetItem(PyImport_GetModuleDict(), names.torch)) return false;
    return add_text(call, getenv("TENSOROPS_DEVICE")) && add_text(call, getenv("TENSOROPS_DETERMINISTIC")) &&
           add_number(call, torch.type && is_true(torch.is_deterministic));
}

// A binding may count on one array standing in several places.
static bool add_first_place(Call *call, Py_ssize_t position) {
    const uintptr_t address = call->addresses[position];
    const uint64_t size = (uint64_t)call->rooms * ROOM_PLACES;
    uint64_t at = (address * 0x9E3779B97F4A7C15u >> 32) * size >> 32;
    while (call->places[at] && call->addresses[call->places[at] - 1] != address) at = (at + 1) % size;
    if (!call->places[at]) call->places[at] = (uint16_t)(position + 1);
    return add(call, &call->places[at], sizeof *call->places);
}

static bool read_arrays(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast) {
    const Py_ssize_t count = call->operand_count;
    bool has_tensors = false;
    if (count >= FEWEST_TO_SHARE) memset(call->places, 0, (size_t)call->rooms * ROOM_PLACES * sizeof *call->places);
    for (Py_ssize_t n = 0; n < count + (out != Py_None); n++) {
        PyObject *array = n < count ? PyTuple_GetItem(operands, n) : out, *type = (PyObject *)Py_TYPE(array);
        uintptr_t *address = &call->addresses[n];
        *address = 0;
        if (!add(call, type == numpy.type ? "n" : type == cupy_type ? "c" : "t", 1)) return false;
        if (type == numpy.type) {
            call->is_launchable = false;
            if (out != Py_None || !read_numpy(call, array)) return false;
        } else if (type == torch.type || type == torch.parameter_type) {
            if (!has_tensors && !read_modes(call, ignores_autocast)) return false;
            has_tensors = true;
            if (!read_torch(call, array, address) || (n == count && !may_be_written(array))) return false;
        } else if (type != cupy_type || !read_cupy(call, array, address)) {
            return false;
        }
        if (count >= FEWEST_TO_SHARE && !add_first_place(call, n)) return false;
    }
    return add_number(call, 2 * count + (out != Py_None));
}

static bool make_rooms(Call *call) {
    const Py_ssize_t rooms = call->rooms = 1 + (call->operand_count - 1) / ROOM_ARRAYS;
    if (rooms > 1 && !(call->heap = PyMem_Malloc((size_t)rooms * sizeof call->room))) return false;
    call->numbers = rooms > 1 ? call->heap : call->room;
    call->addresses = (uintptr_t *)(call->numbers + rooms * ROOM_NUMBERS);
    call->places = (uint16_t *)(call->addresses + rooms * ROOM_ARRAYS + 2);
    call->look = (char *)(call->places + rooms * ROOM_PLACES);
    return true;
}

void end_call(Call *call) { PyMem_Free(call->heap); }

bool read_call(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast) {
    call->heap = NULL;
    if (!PyTuple_Check(operands)) return false;
    call->operand_count = PyTuple_Size(operands);
    call->look_bytes = call->number_count = 0;
    call->is_launchable = true;
    return call->operand_count <= MAX_OPERANDS && make_rooms(call) && read_arrays(call, operands, out, ignores_autocast) &&
           read_settings(call) && !PyErr_Occurred();
}
