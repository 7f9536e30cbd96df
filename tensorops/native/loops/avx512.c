// The loops for AVX-512. Only this file is compiled for it, so the module loads on any x86-64.
#ifdef __x86_64__
#include <immintrin.h>

#include "loops.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define VECTOR_BYTES 64
#define LOOPS avx512_loops
#include "instruction_set.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
