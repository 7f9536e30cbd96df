// A call's alpha and beta: from Python's numbers to the bytes that a launch takes.
#include "call_path.h"

#include <string.h>

static bool read_scalar(Scalars *scalars, int n, PyObject *number) {
    scalars->given[n] = number;
    scalars->imaginary[n] = 0;
    if (PyLong_CheckExact(number)) {
        int overflows;
        scalars->real[n] = (double)(scalars->whole[n] = PyLong_AsLongLongAndOverflow(number, &overflows));
        return !overflows;
    }
    if (PyFloat_Check(number)) {
        scalars->real[n] = PyFloat_AsDouble(number);
        if (scalars->kind == 'i') scalars->kind = 'f';
        return true;
    }
    if (!PyComplex_Check(number)) return false;
    scalars->real[n] = PyComplex_RealAsDouble(number);
    scalars->imaginary[n] = PyComplex_ImagAsDouble(number);
    scalars->kind = 'c';
    return true;
}

bool read_scalars(Scalars *scalars, PyObject *alpha, PyObject *beta) {
    scalars->kind = 'i';
    if (!read_scalar(scalars, 0, alpha) || !read_scalar(scalars, 1, beta)) return false;
    const bool has_alpha = scalars->real[0] != 1 || scalars->imaginary[0] != 0;
    const bool has_beta = scalars->real[1] != 0 || scalars->imaginary[1] != 0;
    scalars->scaling = has_beta ? ALPHA_AND_BETA : has_alpha ? ALPHA : UNSCALED;
    return true;
}

static char kind_of(int64_t type) { return (char)(type % 256); }
static size_t bytes_of(int64_t type) { return (size_t)(type / 256); }

bool is_scalar_type(int64_t type) {
    const size_t bytes = kind_of(type) == 'c' ? bytes_of(type) / 2 : bytes_of(type);
    if (kind_of(type) == 'i') return bytes >= 1 && bytes <= 8;
    return (kind_of(type) == 'f' || kind_of(type) == 'c') && (bytes == 4 || bytes == 8);
}

bool scalars_fit(const Scalars *scalars, int64_t type) {
    return scalars->kind == 'i' || kind_of(type) == 'c' || scalars->kind == kind_of(type);
}

static char *put_real(char *target, double value, size_t bytes) {
    const float narrow = (float)value;
    memcpy(target, bytes == 4 ? (const void *)&narrow : &value, bytes);
    return target + bytes;
}

// Integers wrap, so a narrow one is the first bytes of a wide one.
void pack_scalars(const Scalars *scalars, int64_t type, char *target) {
    const size_t bytes = bytes_of(type);
    for (int n = 0; n < 2; n++, target += bytes) {
        if (kind_of(type) == 'i') memcpy(target, &scalars->whole[n], bytes);
        else if (kind_of(type) == 'f') put_real(target, scalars->real[n], bytes);
        else put_real(put_real(target, scalars->real[n], bytes / 2), scalars->imaginary[n], bytes / 2);
    }
}
