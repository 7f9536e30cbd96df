// One arithmetic, and the three loops that multiply in it. It is included once for each, after defining:
//   NAME, and TEXT for Python     T, the type of a lane, and T_BYTES     PARTS, which is 2 for complex numbers
//   COMBINE, REDUCE, its IDENTITY, and MULTIPLY_ADD if the two are one instruction
//   IS_TUNED, for tiles of every shape; they take long to compile

#define OWN(name) JOINED(name##_, NAME)
#define Vector OWN(Vector)
#define Total OWN(Total)
typedef VECTOR_OF(T, VECTOR_BYTES) Vector;
#define LANE_COUNT JOINED(LANES_OF_, T_BYTES)
#define SPREAD(value) ((T)(value) - (Vector){0})
#define LOAD_PART(source, part) ((Vector)load_part(source, part, T_BYTES))
#define LANE_XOR(i, distance) (i ^ (distance) % LANE_COUNT)
#define LANE_OF_PAIR(i, which) (i / 2 * 2 + which)
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(a, b, total) REDUCE(total, COMBINE(a, b))
#endif

// A complex total keeps the products with b's real parts apart from those with its imaginary parts until the end.
typedef struct {
    Vector parts[PARTS];
} Total;

INLINE Total OWN(no_terms)(void) {
    Total total;
    UNROLLED for (int part = 0; part < PARTS; part++) total.parts[part] = SPREAD(IDENTITY);
    return total;
}

#if PARTS == 2
#define ALTERNATING(i, odd) (i % 2 ? odd : -(odd))
INLINE Vector OWN(times_i)(Vector value, T sign) {
    return SHUFFLED(value, value, LANE_COUNT, LANE_XOR, 1) *
           ((Vector){JOINED(EACH_, LANE_COUNT)(ALTERNATING, 1, 0)} * sign);
}

// conj(a) b is conj(a conj(b)). A plain sum leaves out the products with 0, which would turn infinities into NaN.
INLINE Vector OWN(value_of)(Total total, const Step *step) {
    Vector value = total.parts[0];
    if (step->has_b) value += OWN(times_i)(total.parts[1], step->is_conjugated[A] == step->is_conjugated[B] ? 1 : -1);
    return step->is_conjugated[A] ? value * (Vector){JOINED(EACH_, LANE_COUNT)(ALTERNATING, -1, 0)} : value;
}

INLINE Total OWN(add_term)(Total total, Vector a, Vector b) {
    total.parts[0] = MULTIPLY_ADD(a, SHUFFLED(b, b, LANE_COUNT, LANE_OF_PAIR, 0), total.parts[0]);
    total.parts[1] = MULTIPLY_ADD(a, SHUFFLED(b, b, LANE_COUNT, LANE_OF_PAIR, 1), total.parts[1]);
    return total;
}

INLINE Vector OWN(scaled)(Vector value, const T *scalar) {
    return MULTIPLY_ADD(OWN(times_i)(value, 1), SPREAD(scalar[1]), value * scalar[0]);
}
#else
INLINE Vector OWN(value_of)(Total total, const Step *step) { return (void)step, total.parts[0]; }
INLINE Total OWN(add_term)(Total total, Vector a, Vector b) { return (Total){{MULTIPLY_ADD(a, b, total.parts[0])}}; }
INLINE Vector OWN(scaled)(Vector value, const T *scalar) { return COMBINE(value, SPREAD(*scalar)); }
#endif

INLINE void OWN(put)(char *target, Vector value, Part part, bool accumulates) {
    if (accumulates) value = REDUCE(LOAD_PART(target, part), value);
    store_part(target, (Bytes)value, part, T_BYTES);
}

static void OWN(scale)(char *values, const char *former, Word bytes, const char *scalars) {
    T own[2 * PARTS];
    memcpy(own, scalars, sizeof own);
    for (Word n = 0; n < bytes; n += VECTOR_BYTES) {
        Vector value = OWN(scaled)((Vector)load(values + n), own);
        if (former) value = REDUCE(value, OWN(scaled)((Vector)load(former + n), own + PARTS));
        store(values + n, (Bytes)value);
    }
}

#include "dots.h"
#include "lanes.h"
#include "tiles.h"

#if IS_TUNED
#include "grouped/jobs.h"
#endif

static const Arithmetic OWN(arithmetic) = {
    TEXT, OWN(tiles), OWN(tiles_on_panels), OWN(lanes), OWN(dots), .scale = OWN(scale),
#if IS_TUNED
    .run_grouped = OWN(run_grouped),
#endif
};

#undef NAME
#undef TEXT
#undef PARTS
#undef COMBINE
#undef REDUCE
#undef IDENTITY
#undef MULTIPLY_ADD
#undef IS_TUNED
#undef IS_FINAL
