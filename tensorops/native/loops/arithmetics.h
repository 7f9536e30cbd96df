// The arithmetics on lanes of type T, whose name is REAL. Floats also have a COMPLEX name.
// Integers wrap in a sum of products, and saturate in the other semirings, as core/semirings.py defines.

#ifdef COMPLEX
#define ADDED(a, b) ((a) + (b))
#define MULTIPLIED(a, b) ((a) * (b))

#define NAME JOINED(sum_, REAL)
#define TEXT "add mul " QUOTED(REAL)
#define PARTS 1
#define COMBINE MULTIPLIED
#define REDUCE ADDED
#define IDENTITY 0
#define MULTIPLY_ADD JOINED(FUSED_, T_BYTES)
#define IS_TUNED 1
#include "products.h"

#define NAME JOINED(sum_, COMPLEX)
#define TEXT "add mul " QUOTED(COMPLEX)
#define PARTS 2
#define COMBINE MULTIPLIED
#define REDUCE ADDED
#define IDENTITY 0
#define MULTIPLY_ADD JOINED(FUSED_, T_BYTES)
#define IS_TUNED 1
#include "products.h"

#else
typedef VECTOR_OF(JOINED(JOINED(u, REAL), _t), VECTOR_BYTES) JOINED(Unsigned_, REAL);
#define ADDED(a, b) ((Vector)((JOINED(Unsigned_, REAL))(a) + (JOINED(Unsigned_, REAL))(b)))
#define MULTIPLIED(a, b) ((Vector)((JOINED(Unsigned_, REAL))(a) * (JOINED(Unsigned_, REAL))(b)))

#define NAME JOINED(sum_, REAL)
#define TEXT "add mul " QUOTED(REAL)
#define PARTS 1
#define COMBINE MULTIPLIED
#define REDUCE ADDED
#define IDENTITY 0
#define IS_TUNED 0
#include "products.h"

#endif

#define Lanes JOINED(Lanes_, REAL)
typedef VECTOR_OF(T, VECTOR_BYTES) Lanes;

#ifdef COMPLEX
// NaN wins, as in numpy.maximum.
INLINE Lanes JOINED(larger_, REAL)(Lanes a, Lanes b) { return CHOSEN((b > a) | (b != b), b, a); }
INLINE Lanes JOINED(smaller_, REAL)(Lanes a, Lanes b) { return CHOSEN((b < a) | (b != b), b, a); }
#define PLUS_UNDER_MAX ADDED
#define PLUS_UNDER_MIN ADDED
#define TIMES_UNDER_MAX MULTIPLIED

#else
INLINE Lanes JOINED(larger_, REAL)(Lanes a, Lanes b) { return (Lanes)JOINED(LARGER_, T_BYTES)(a, b); }
INLINE Lanes JOINED(smaller_, REAL)(Lanes a, Lanes b) { return (Lanes)JOINED(SMALLER_, T_BYTES)(a, b); }
#define PLUS_UNDER_MAX(a, b) JOINED(saturated_sum_, REAL)(a, b, LOWEST)
#define PLUS_UNDER_MIN(a, b) JOINED(saturated_sum_, REAL)(a, b, HIGHEST)
#define TIMES_UNDER_MAX JOINED(saturated_product_, REAL)

// Both extremes are infinities, and `zero` is the one that wins where they meet.
// Most of this depends on only one of a and b, so a tile computes it once for several terms.
INLINE Lanes JOINED(saturated_sum_, REAL)(Lanes a, Lanes b, T zero) {
    const Lanes a_is_infinite = (a == LOWEST) | (a == HIGHEST), b_is_infinite = (b == LOWEST) | (b == HIGHEST);
    // The range of a in which the sum does not overflow. An infinite b leaves only 0.
    const Lanes least = (LOWEST - (b & (b < 0))) & ~b_is_infinite, most = (HIGHEST - (b & (b > 0))) & ~b_is_infinite;
    const Lanes sum = JOINED(smaller_, REAL)(JOINED(larger_, REAL)(a, least), most) + b;
    return BLENDED(a_is_infinite & (b != zero), a, sum);
}

#define Rough JOINED(Rough_, REAL)
typedef VECTOR_OF(ROUGH, VECTOR_BYTES) Rough;

// Before AVX-512 no instruction converts 64-bit integers, so each half becomes the last digits of a double.
INLINE Rough JOINED(as_floats_, REAL)(Lanes x) {
#if T_BYTES == 8 && VECTOR_BYTES < 64
    const Unsigned_int64 bits = (Unsigned_int64)x;
    const Rough high = (Rough)(bits >> 32 ^ 0x4530000080000000), low = (Rough)((bits & 0xffffffff) | 0x4330000000000000);
    return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
#else
    return __builtin_convertvector(x, Rough);
#endif
}

// A product that has wrapped is off by at least the type's whole range, which a rough product in floats shows.
INLINE Lanes JOINED(saturated_product_, REAL)(Lanes a, Lanes b) {
    typedef JOINED(Unsigned_, REAL) Unsigned;
    const Lanes wrapped = (Lanes)((Unsigned)a * (Unsigned)b), none = {0};
    const Rough rough = JOINED(as_floats_, REAL)(a) * JOINED(as_floats_, REAL)(b);
    const Rough error = rough - JOINED(as_floats_, REAL)(wrapped);
    return BLENDED(error > (ROUGH)HIGHEST, none + HIGHEST, BLENDED(error < (ROUGH)LOWEST, none + LOWEST, wrapped));
}
#endif

#define NAME JOINED(max_plus_, REAL)
#define TEXT "max add " QUOTED(REAL)
#define PARTS 1
#define COMBINE PLUS_UNDER_MAX
#define REDUCE JOINED(larger_, REAL)
#define IDENTITY LOWEST
#define IS_TUNED 0
#include "products.h"

#define NAME JOINED(min_plus_, REAL)
#define TEXT "min add " QUOTED(REAL)
#define PARTS 1
#define COMBINE PLUS_UNDER_MIN
#define REDUCE JOINED(smaller_, REAL)
#define IDENTITY HIGHEST
#define IS_TUNED 0
#include "products.h"

#define NAME JOINED(max_product_, REAL)
#define TEXT "max mul " QUOTED(REAL)
#define PARTS 1
#define COMBINE TIMES_UNDER_MAX
#define REDUCE JOINED(larger_, REAL)
#define IDENTITY LOWEST
#define IS_TUNED 0
#include "products.h"

#undef T
#undef T_BYTES
#undef REAL
#undef COMPLEX
#undef LOWEST
#undef HIGHEST
#undef ADDED
#undef MULTIPLIED
#undef ROUGH
#undef PLUS_UNDER_MAX
#undef PLUS_UNDER_MIN
#undef TIMES_UNDER_MAX
