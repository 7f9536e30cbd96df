// What the kernels of this folder share. core/exponents.py explains levels and shifts.
// Needs: Sum, Index.
constexpr int THREADS = 256;

// 0 for what is not finite.
INLINE Sum finite_size(Sum x) { return x - x != 0 ? 0 : x < 0 ? -x : x; }

// This thread's share of target = source * factor * 2^shift. In thirds, since the whole power may not fit the type.
INLINE void scale(const Sum* source, Sum* target, Index count, int shift, double factor) {
    const Sum third = ldexp(1.0, shift / 3), rest = ldexp(factor, shift - shift / 3 * 2);
#pragma unroll 4
    for (Index i = (Index)blockIdx.x * THREADS + threadIdx.x; i < count; i += (Index)gridDim.x * THREADS)
        target[i] = source[i] * third * third * rest;
}
