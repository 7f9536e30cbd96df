// The loops for AVX2. Only this file is compiled for it, so the module loads on any x86-64.
#ifdef __x86_64__
#include <immintrin.h>

#include "loops.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define VECTOR_BYTES 32
#define LOOPS avx2_loops
#include "instruction_set.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
