// The arithmetics on lanes of type T, whose name is REAL. Floats also have a COMPLEX name. Integers wrap.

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

// NaN wins, as in numpy.maximum.
#define Lanes JOINED(Lanes_, REAL)
typedef VECTOR_OF(T, VECTOR_BYTES) Lanes;
INLINE Lanes JOINED(larger_, REAL)(Lanes a, Lanes b) { return CHOSEN((b > a) | (b != b), b, a); }
INLINE Lanes JOINED(smaller_, REAL)(Lanes a, Lanes b) { return CHOSEN((b < a) | (b != b), b, a); }

#define NAME JOINED(max_plus_, REAL)
#define TEXT "max add " QUOTED(REAL)
#define PARTS 1
#define COMBINE ADDED
#define REDUCE JOINED(larger_, REAL)
#define IDENTITY LOWEST
#define IS_TUNED 0
#include "products.h"

#define NAME JOINED(min_plus_, REAL)
#define TEXT "min add " QUOTED(REAL)
#define PARTS 1
#define COMBINE ADDED
#define REDUCE JOINED(smaller_, REAL)
#define IDENTITY HIGHEST
#define IS_TUNED 0
#include "products.h"

#define NAME JOINED(max_product_, REAL)
#define TEXT "max mul " QUOTED(REAL)
#define PARTS 1
#define COMBINE MULTIPLIED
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
