// All the loops, for the instruction set that the including file has chosen.
#include <math.h>

#include "loops.h"
#include "vectors.h"

#include "ahead.h"
#include "conversions.h"
#include "grouped/table.h"
#include "moves.h"
#include "panels.h"

#include "indexed/jobs.h"
#include "pointwise/jobs.h"

#define QUOTED_AS_IS(name) #name
#define QUOTED(name) QUOTED_AS_IS(name)
// This many independent totals hide the latency of an addition.
enum { GROUP = 4 };
typedef void Tile(const Product *product, const char *a, const char *b, char *out, const Place *vectors,
                  const Place *columns);

#define T float
#define T_BYTES 4
#define REAL float32
#define COMPLEX complex64
#define LOWEST -INFINITY
#define HIGHEST INFINITY
#include "arithmetics.h"

#define T double
#define T_BYTES 8
#define REAL float64
#define COMPLEX complex128
#define LOWEST -INFINITY
#define HIGHEST INFINITY
#include "arithmetics.h"

#define T int32_t
#define T_BYTES 4
#define REAL int32
#define ROUGH float
#define LOWEST INT32_MIN
#define HIGHEST INT32_MAX
#include "arithmetics.h"

#define T int64_t
#define T_BYTES 8
#define REAL int64
#define ROUGH double
#define LOWEST INT64_MIN
#define HIGHEST INT64_MAX
#include "arithmetics.h"

// Booleans are bytes of 0 or 1. Once all the totals of a tile are true, no further term can change them.
INLINE bool are_all_true(Bytes values) {
    uint64_t words[VECTOR_BYTES / 8], all = 0x0101010101010101;
    memcpy(words, &values, sizeof words);
    UNROLLED for (int n = 0; n < VECTOR_BYTES / 8; n++) all &= words[n];
    return all == 0x0101010101010101;
}

#define BOTH(a, b) ((a) & (b))
#define EITHER(a, b) ((a) | (b))
#define T uint8_t
#define T_BYTES 1
#define NAME or_and
#define TEXT "add mul bool"
#define PARTS 1
#define COMBINE BOTH
#define REDUCE EITHER
#define IDENTITY 0
#define IS_FINAL are_all_true
#define IS_TUNED 0
#include "products.h"

#define SEMIRINGS_OF(type) \
    &arithmetic_sum_##type, &arithmetic_max_plus_##type, &arithmetic_min_plus_##type, &arithmetic_max_product_##type
static const Arithmetic *const arithmetics[] = {
    SEMIRINGS_OF(float32), SEMIRINGS_OF(float64), SEMIRINGS_OF(int32), SEMIRINGS_OF(int64),
    &arithmetic_sum_complex64, &arithmetic_sum_complex128, &arithmetic_or_and, NULL,
};

const Loops LOOPS = {VECTOR_BYTES, move_box, arithmetics, conversions, run_indexed, run_pointwise};
