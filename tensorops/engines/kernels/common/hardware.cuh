// All that needs PTX. The tests put a host version in its place and run the rest on the CPU.
#define INLINE __device__ __forceinline__
#define OUTLINED __device__ __noinline__

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };
struct Tf32 { unsigned bits; };

extern __shared__ __align__(16) unsigned char shared_memory[];

INLINE float widen(Half x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
INLINE float widen(BFloat x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE Half to_half(float x) { Half y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
INLINE Half to_half(double x) { Half y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(x)); return y; }
#if __CUDA_ARCH__ >= 800
INLINE BFloat to_bfloat(float x) { BFloat y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
#else
// Older cards have no instruction for it. This rounds to the nearest, and a tie to the even neighbour.
INLINE BFloat to_bfloat(float x) {
    const unsigned bits = __float_as_uint(x);
    return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#endif
INLINE Tf32 to_tf32(float x) { Tf32 y; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y.bits) : "f"(x)); return y; }

// These pass NaN on, in one instruction where there is one.
#if __CUDA_ARCH__ >= 800
INLINE float maximum(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
INLINE float minimum(float a, float b) { float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#else
INLINE float maximum(float a, float b) { return a > b || a != a ? a : b; }
INLINE float minimum(float a, float b) { return a < b || a != a ? a : b; }
#endif

// On Hopper a kernel starts while its predecessor in the stream is finishing, and must wait before it touches memory.
// The successor starts once every block has admitted it, or has ended. Its blocks go wherever there is room just then,
// so a kernel that fills the GPU admits it only near its end, lest they all land on a few multiprocessors.
#if __CUDA_ARCH__ >= 900
INLINE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void admit_successor() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
INLINE void await_predecessor() {}
INLINE void admit_successor() {}
#endif

constexpr bool HAS_ASYNC_COPIES = __CUDA_ARCH__ >= 800;
// Starts a copy of 4, 8 or 16 bytes to shared memory, if it is wanted. Behind a branch of its own, each copy
// would have its addresses computed from scratch. AHEAD has the second-level cache fetch 256 bytes at a time.
template <int BYTES, bool THROUGH_L1, bool AHEAD, class T>
INLINE void copy_async(T* shared, int offset, const T* global, bool wanted) {
    const unsigned address = (unsigned)__cvta_generic_to_shared(shared) + offset * (int)sizeof(T);
#define COPY_ASYNC(how) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." how " [%0], [%1], %2; }" \
                 ::"r"(address), "l"(global), "n"(BYTES), "r"((int)wanted))
    if constexpr (BYTES == 16 && !THROUGH_L1 && AHEAD) COPY_ASYNC("cg.shared.global.L2::256B");
    else if constexpr (BYTES == 16 && !THROUGH_L1) COPY_ASYNC("cg.shared.global");
    else if constexpr (AHEAD) COPY_ASYNC("ca.shared.global.L2::256B");
    else COPY_ASYNC("ca.shared.global");
}
// The same reading ahead, for what is too narrow to copy so.
INLINE unsigned short load_2_bytes_ahead(const void* global, bool wanted, unsigned short otherwise) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.L2::256B.u16 %0, [%1]; }"
                 : "+h"(otherwise) : "l"(global), "r"((int)wanted));
    return otherwise;
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of this thread's committed copies but the latest PENDING groups.
template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// The compiler would split some of these.
INLINE void store_16_bytes(void* global, const unsigned (&words)[4]) {
    asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};"
                 ::"l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// A warp adds a 16 x K by K x 8 product to c. Lane 4g + t holds a quarter t of the terms, for rows g
// and g + 8 of a and column g of b, and columns 2t and 2t + 1 of the same rows of c.
INLINE void multiply_tile(double (&c)[4], const double (&a)[2][1], const double (&b)[1]) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3]) : "d"(a[0][0]), "d"(a[1][0]), "d"(b[0]));
#else
#pragma unroll
    for (int h = 0; h < 2; h++)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+d"(c[2 * h]), "+d"(c[2 * h + 1]) : "d"(a[h][0]), "d"(b[0]));
#endif
}

#define MULTIPLY_TILE(shape_and_types, a0, a1, a2, a3, b0, b1) \
    asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <class T> INLINE unsigned pair(const T* x) { return x[0].bits | (unsigned)x[1].bits << 16; }

INLINE void multiply_tile(float (&c)[4], const Tf32 (&a)[2][2], const Tf32 (&b)[2]) {
    MULTIPLY_TILE("m16n8k8.row.col.f32.tf32.tf32.f32",
                  a[0][0].bits, a[1][0].bits, a[0][1].bits, a[1][1].bits, b[0].bits, b[1].bits);
}
INLINE void multiply_tile(float (&c)[4], const Half (&a)[2][4], const Half (&b)[4]) {
    MULTIPLY_TILE("m16n8k16.row.col.f32.f16.f16.f32",
                  pair(a[0]), pair(a[1]), pair(a[0] + 2), pair(a[1] + 2), pair(b), pair(b + 2));
}
INLINE void multiply_tile(float (&c)[4], const BFloat (&a)[2][4], const BFloat (&b)[4]) {
    MULTIPLY_TILE("m16n8k16.row.col.f32.bf16.bf16.f32",
                  pair(a[0]), pair(a[1]), pair(a[0] + 2), pair(a[1] + 2), pair(b), pair(b + 2));
}

INLINE unsigned quad(const signed char* x) {
    return (x[0] & 255) | (x[1] & 255) << 8 | (x[2] & 255) << 16 | (unsigned)x[3] << 24;
}

INLINE void multiply_tile(int (&c)[4], const signed char (&a)[2][8], const signed char (&b)[8]) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(quad(a[0])), "r"(quad(a[1])), "r"(quad(a[0] + 4)), "r"(quad(a[1] + 4)), "r"(quad(b)), "r"(quad(b + 4)));
}
