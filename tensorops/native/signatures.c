// A call's signature. Its look is equal for calls of one structure and like extents, and its numbers tell the rest.
#include "call_path.h"

#include <stdlib.h>
#include <string.h>

// With fewer operands than this, no two steps can be the same.
enum { FEWEST_TO_SHARE = 4 };

// The addresses from an array's lowest byte to past its highest.
typedef struct { uintptr_t low, high; } Reach;

static bool add(Call *call, const void *bytes, size_t count) {
    if (count >= (size_t)(call->rooms * ROOM_LOOK_BYTES - call->look_bytes)) return false;
    memcpy(call->look + call->look_bytes, bytes, count);
    call->look_bytes += (Py_ssize_t)count;
    return true;
}

static bool add_number(Call *call, int64_t number) { return number >= 0 && add(call, &number, sizeof number); }

static bool add_text(Call *call, const char *text) { return add(call, text ? text : "", text ? strlen(text) + 1 : 1); }

// Like extents are within a factor of two on a GPU, and of four on the CPU. An extent of 1 is like no other.
static bool add_array(Call *call, const Array *array) {
    char sizes[MAX_RANK];
    if (call->number_count + 2 * array->rank > call->rooms * ROOM_NUMBERS) return false;
    for (int n = 0; n < array->rank; n++) {
        const int bits = array->extents[n] > 0 ? 64 - __builtin_clzll((unsigned long long)array->extents[n]) : 0;
        sizes[n] = (char)(array->is_on_host ? bits / 2 + (bits > 0) : bits);
        call->numbers[call->number_count + n] = array->extents[n];
        call->numbers[call->number_count + array->rank + n] = array->strides[n];
    }
    call->number_count += 2 * array->rank;
    return add(call, array->look, sizeof array->look) && add(call, sizes, (size_t)array->rank);
}

static Reach reach_of(const Array *array) {
    Reach reach = {array->address, array->address + (uintptr_t)array->itemsize};
    for (int n = 0; n < array->rank; n++)
        *(array->strides[n] < 0 ? &reach.low : &reach.high) += (uintptr_t)((array->extents[n] - 1) * array->strides[n]);
    return reach;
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

// The numbers of out come last. Python takes a call whose out may overlap an operand.
static bool read_arrays(Call *call, PyObject *operands, PyObject *out) {
    const Py_ssize_t count = call->operand_count;
    Array array, written;
    if (out != Py_None && (!read_array(&written, out, true) || written.wants_gradient)) return false;
    const Reach target = out != Py_None ? reach_of(&written) : (Reach){0, 0};
    if (count >= FEWEST_TO_SHARE) memset(call->places, 0, (size_t)call->rooms * ROOM_PLACES * sizeof *call->places);
    for (Py_ssize_t n = 0; n < count; n++) {
        if (!read_array(&array, PyTuple_GetItem(operands, n), false) || !add_array(call, &array)) return false;
        call->addresses[n] = array.address;
        call->is_launchable &= !array.wants_gradient;
        call->has_tensors |= array.is_tensor;
        if (count >= FEWEST_TO_SHARE && !add_first_place(call, n)) return false;
        const Reach own = target.high ? reach_of(&array) : target;
        if (own.low < target.high && target.low < own.high) return false;
    }
    if (out != Py_None) call->addresses[count] = written.address, call->has_tensors |= written.is_tensor;
    return (out == Py_None || add_array(call, &written)) && add_number(call, 2 * count + (out != Py_None));
}

// What a call depends on besides its arrays.
static bool read_settings(Call *call, bool ignores_autocast) {
    const int64_t modes = call->has_tensors ? torch_modes(ignores_autocast) : 0;
    call->is_launchable &= !modes;
    return add_number(call, modes) && add(call, &call->scalars.scaling, 1) && add_text(call, getenv("TENSOROPS_DEVICE")) &&
           add_text(call, getenv("TENSOROPS_DETERMINISTIC")) && add_number(call, torch_settings());
}

static bool make_rooms(Call *call) {
    const Py_ssize_t rooms = call->rooms = 1 + (call->operand_count - 1) / ROOM_ARRAYS;
    if (rooms > 1 && !(call->heap = PyMem_Malloc((size_t)rooms * sizeof call->room))) return false;
    call->numbers = rooms > 1 ? call->heap : call->room;
    call->addresses = (uintptr_t *)(call->numbers + rooms * ROOM_NUMBERS);
    call->places = (uint16_t *)(call->addresses + rooms * ROOM_ADDRESSES);
    call->look = (char *)(call->places + rooms * ROOM_PLACES);
    return true;
}

void end_call(Call *call) { PyMem_Free(call->heap); }

bool read_call(Call *call, PyObject *operands, PyObject *out, bool ignores_autocast) {
    if (!PyTuple_Check(operands) || (call->scalars.scaling == ALPHA_AND_BETA && out == Py_None)) return false;
    call->operand_count = PyTuple_Size(operands);
    call->look_bytes = call->number_count = 0;
    call->is_launchable = true, call->has_tensors = false;
    return call->operand_count <= MAX_OPERANDS && make_rooms(call) && read_arrays(call, operands, out) &&
           read_settings(call, ignores_autocast) && !PyErr_Occurred();
}
