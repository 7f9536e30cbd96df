// A pointwise step. Its grid is cut into boxes, and each instruction works through a whole box before the next one starts.
// So a register has a lane for each point of a box. engines/cpu/pointwise/records.py writes the words.
#include <complex.h>
#undef I

// The lanes of a register are a whole number of chunks. A uniform register has one chunk, whose lanes are all alike.
enum { CHUNK_VECTORS = 4, CHUNK_BYTES = CHUNK_VECTORS * VECTOR_BYTES };
enum { LOAD, STORE, NUMBER, CONVERT, ADD_UP, ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATIVE, DOT, SQRT, EXP, POWER, ABS, CONJ,
       REAL_PART, IMAGINARY_PART, MODULUS, FROM_PARTS };

// Three lists follow: the modes, the tensors, and for each shape of box its points and a Runs for each tensor.
// Then come the instructions, and the tables. A shape's number has a bit for each mode in which the box is short.
typedef struct {
    Word mode_count, kept_count, tensor_count, register_count, register_bytes;
    Word kept_boxes, summed_boxes, parts, part_bytes;
    Word instructions, instruction_words;  // the first is a position among the step's words
} Sweep;
typedef struct { Word boxes, short_bit; } SweepMode;  // The bit is 0 if the last box is whole.
typedef struct { Word base, strides[]; } SweepTensor;  // The strides lead from box to box, in bytes.
// A box's lanes lie in a tensor as so many runs. The table has their offsets in bytes; the stride counts elements.
typedef struct { Word length, stride, count, table; } Runs;
// An operand is twice a register's number, plus one if that is uniform. The first is the one that is written.
// The others of a load or a store are a tensor and an offset in bytes, and those of a number are its bytes. A conversion
// has its source, the size of an element of that, and its own position among the conversions.
// Up to CONVERT the type is the size of an element. From there on it counts float32, complex64, float64 and complex128.
typedef struct { Word operation, type, count, operands[]; } Operation;

typedef struct {
    const Word *words;
    const Runs *runs;
    char **tensors, **registers;  // A register may stand for the memory that it was loaded from.
    char *lanes;
    Word register_bytes, points;
    bool is_first;  // of the boxes of a sum
} Box;

#include "moving.h"

#if VECTOR_BYTES == 64
#define SQRT_4 _mm512_sqrt_ps
#define SQRT_8 _mm512_sqrt_pd
#elif VECTOR_BYTES == 32
#define SQRT_4 _mm256_sqrt_ps
#define SQRT_8 _mm256_sqrt_pd
#endif

#define T float
#define T_BYTES 4
#define WHOLE int32_t
#define MATH(name) name##f
#define PARTS 1
#include "lanes.h"
#define PARTS 2
#include "lanes.h"
#undef T
#undef T_BYTES
#undef WHOLE
#undef MATH

#define T double
#define T_BYTES 8
#define WHOLE int64_t
#define MATH(name) name
#define PARTS 1
#include "lanes.h"
#define PARTS 2
#include "lanes.h"
#undef T
#undef T_BYTES
#undef WHOLE
#undef MATH

// Moves the tensors to a box, and gives the number of its shape.
static Word find_box(const Sweep *sweep, char *const *addresses, Word kept, Word summed, char **tensors) {
    const SweepMode *modes = (const SweepMode *)(sweep + 1);
    const Word *first = (const Word *)(modes + sweep->mode_count), each = 1 + sweep->mode_count;
    Word shape = 0;
    for (Word t = 0; t < sweep->tensor_count; t++) tensors[t] = addresses[((const SweepTensor *)(first + t * each))->base];
    for (Word m = 0; m < sweep->mode_count; m++) {
        Word *rest = m < sweep->kept_count ? &kept : &summed;
        const Word digit = *rest % modes[m].boxes;
        *rest /= modes[m].boxes;
        if (digit + 1 == modes[m].boxes) shape |= modes[m].short_bit;
        for (Word t = 0; digit && t < sweep->tensor_count; t++) tensors[t] += digit * ((const SweepTensor *)(first + t * each))->strides[m];
    }
    return shape;
}

// A job is one box of the result, with the boxes of one part of its sum.
static void run_pointwise(const Word *words, char *const *addresses, char *scratch, Word first, Word end) {
    static void (*const operate[])(const Box *, const Operation *) = {operate_4_1, operate_4_2, operate_8_1, operate_8_2};
    const Sweep *sweep = (const Sweep *)words;
    const Word count = sweep->tensor_count, shape_words = 1 + count * (Word)(sizeof(Runs) / sizeof(Word));
    const Word *shapes = (const Word *)((const SweepMode *)(sweep + 1) + sweep->mode_count) + count * (1 + sweep->mode_count);
    char **registers = (char **)(scratch + sweep->register_count * sweep->register_bytes);
    char **tensors = registers + sweep->register_count;
    Box box = {words, NULL, tensors, registers, scratch, sweep->register_bytes, 0, false};
    // Lanes past a box's last point are computed too, and denormal numbers there would be slow.
    memset(scratch, 0, (size_t)(sweep->register_count * sweep->register_bytes));
    for (Word job = first; job < end; job++) {
        const Word kept = job % sweep->kept_boxes, part = job / sweep->kept_boxes;
        const Word start = part * sweep->summed_boxes / sweep->parts, stop = (part + 1) * sweep->summed_boxes / sweep->parts;
        for (Word summed = start; summed < stop; summed++) {
            const Word *shape = shapes + shape_words * find_box(sweep, addresses, kept, summed, tensors);
            tensors[count - 1] += part * sweep->part_bytes;
            box.points = shape[0], box.runs = (const Runs *)(shape + 1), box.is_first = summed == start;
            for (const Word *at = words + sweep->instructions, *last = at + sweep->instruction_words; at < last;) {
                const Operation *operation = (const Operation *)at;
                (operation->operation <= CONVERT ? move_or_convert : operate[operation->type])(&box, operation);
                at = operation->operands + operation->count;
            }
        }
    }
}
