// Redoes for a call's extents the arithmetic that core/formulas.py noted for another's.
#include "call_path.h"

#include <string.h>

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, SHIFT, BIT_LENGTH, LESS, NOT_LESS, EQUAL, UNEQUAL };

typedef struct { int64_t code, a, b, result; } Line;
typedef struct { int64_t offset, width, source; } Patch;

bool are_sound(const Formulas *f, Py_ssize_t script_words) {
    if (f->lines.count % 4 || f->patches.count % 3) return false;
    for (Py_ssize_t n = 0; n < f->lines.count; n++)
        if (f->lines.at[n] < 0 || f->lines.at[n] >= (n % 4 ? f->registers.count : UNEQUAL + 1)) return false;
    const Patch *patches = (const Patch *)f->patches.at;
    for (const Patch *patch = patches; patch < patches + f->patches.count / 3; patch++) {
        const bool is_inside = patch->offset >= 0 && patch->offset <= 8 * script_words - patch->width;
        if ((patch->width != 4 && patch->width != 8) || !is_inside || patch->source < 0 || patch->source >= f->registers.count)
            return false;
    }
    return true;
}

// With Python's rules. What would overflow counts as a failed guard.
static bool compute(int64_t code, int64_t a, int64_t b, int64_t *result) {
    switch (code) {
        case ADD: return !__builtin_add_overflow(a, b, result);
        case SUBTRACT: return !__builtin_sub_overflow(a, b, result);
        case MULTIPLY: return !__builtin_mul_overflow(a, b, result);
        case DIVIDE:
        case REMAINDER:
            if (b <= 0) return false;
            *result = code == DIVIDE ? a / b - (a % b < 0) : a % b + (a % b < 0) * b;
            return true;
        case AND: *result = a & b; return true;
        case OR: *result = a | b; return true;
        case SHIFT: return b >= 0 && b < 63 && !__builtin_mul_overflow(a, (int64_t)1 << b, result);
        case BIT_LENGTH: *result = a > 0 ? 64 - __builtin_clzll((unsigned long long)a) : 0; return a >= 0;
        case LESS: return a < b;
        case NOT_LESS: return a >= b;
        case EQUAL: return a == b;
        default: return a != b;
    }
}

bool evaluate(const Formulas *f, const Call *call, int64_t *registers) {
    if (call->number_count > f->registers.count) return false;
    memcpy(registers, f->registers.at, (size_t)f->registers.count * sizeof(int64_t));
    memcpy(registers, call->numbers, (size_t)call->number_count * sizeof(int64_t));
    const Line *lines = (const Line *)f->lines.at;
    for (const Line *line = lines; line < lines + f->lines.count / 4; line++)
        if (!compute(line->code, registers[line->a], registers[line->b], &registers[line->result])) return false;
    return true;
}

void apply_patches(const Formulas *f, const int64_t *registers, int64_t *script) {
    const Patch *patches = (const Patch *)f->patches.at;
    for (const Patch *patch = patches; patch < patches + f->patches.count / 3; patch++) {
        const uint32_t narrow = (uint32_t)registers[patch->source];
        if (patch->width == 4) memcpy((char *)script + patch->offset, &narrow, 4);
        else memcpy((char *)script + patch->offset, &registers[patch->source], 8);
    }
}
