// All that needs Hopper's own instructions. The tests put a host version in its place.
// Needs: the macros that spell out the wgmma instruction, for a left operand that is SHARED, or HELD in registers.

// Older compilers disagree about the unit of a tensor map's strides.
constexpr bool HAS_TENSOR_MAPS = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208;

INLINE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }
// The compiler can keep what all lanes agree on in a warp's uniform registers.
INLINE unsigned same_in_warp(unsigned value) { return __shfl_sync(~0u, value, 0); }
INLINE void meet_warp() { __syncwarp(); }
INLINE void meet(unsigned barrier, unsigned threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
INLINE void pass(unsigned barrier, unsigned threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
// Meets the others, and tells whether `mine` was true for any of them.
INLINE bool meet_and_ask(unsigned barrier, unsigned threads, bool mine) {
    unsigned any;
    asm volatile("{ .reg .pred p, q; setp.ne.b32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.b32 %0, 1, 0, q; }"
                 : "=r"(any) : "r"(barrier), "r"(threads), "r"((int)mine) : "memory");
    return same_in_warp(any);
}
template <int COUNT> INLINE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
// The copy engine and the matrix units see ordinary accesses to shared memory only after this.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier in shared memory. A phase ends when so many threads have arrived, and the expected bytes too.
struct alignas(8) Gate {
    unsigned long long state;

    INLINE void prepare(unsigned arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    INLINE void arrive_expecting(unsigned bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    INLINE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // Waits until the phase of this parity has ended.
    INLINE void await(unsigned parity) {
        asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// Starts a copy of 4, 8 or 16 bytes. Outside the tensor it reads nothing, and writes zeros.
template <int BYTES> INLINE void copy_or_clear(void* shared, const void* global, bool is_inside) {
#define COPY_OR_CLEAR(how) \
    asm volatile("cp.async." how ".shared.global.L2::128B [%0], [%1], %2, %3;" \
                 ::"r"(shared_address(shared)), "l"(global), "n"(BYTES), "r"(is_inside ? BYTES : 0))
    if constexpr (BYTES == 16) COPY_OR_CLEAR("cg");
    else COPY_OR_CLEAR("ca");
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void fetch_ahead(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

INLINE void copy_block(void* shared, const void* global, unsigned bytes, Gate& gate) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&gate)) : "memory");
}

// A map is made on the device, so a launch needs nothing but addresses. Every map has five axes of 16-bit elements.
#define SET_FIELD(field, operands, ...) \
    asm volatile("tensormap.replace.tile." field " [%0], " operands ";" ::"r"(shared_address(draft)), __VA_ARGS__ : "memory")
template <class Side, int AXIS = 0> INLINE void describe_axes(void* draft) {
    constexpr unsigned extent = Side::MAP.extents[AXIS], box = Side::MAP.box[AXIS];
    constexpr unsigned long long stride = Side::MAP.strides[AXIS];
    SET_FIELD("global_dim.shared::cta.b1024.b32", "%1, %2", "n"(AXIS), "r"(extent));
    SET_FIELD("box_dim.shared::cta.b1024.b32", "%1, %2", "n"(AXIS), "r"(box));
    SET_FIELD("element_stride.shared::cta.b1024.b32", "%1, %2", "n"(AXIS), "r"(1));
    if constexpr (AXIS > 0) SET_FIELD("global_stride.shared::cta.b1024.b64", "%1, %2", "n"(AXIS - 1), "l"(stride));
    if constexpr (AXIS < 4) describe_axes<Side, AXIS + 1>(draft);
}
// A whole warp calls it. The draft is 128 bytes of shared memory, and the map as many of global memory.
template <class Side> INLINE void make_map(void* map, void* draft, const void* tensor) {
    static_cast<unsigned*>(draft)[threadIdx.x % 32] = 0;
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
        SET_FIELD("global_address.shared::cta.b1024.b64", "%1", "l"(tensor));
        SET_FIELD("rank.shared::cta.b1024.b32", "%1", "n"(4));
        describe_axes<Side>(draft);
        SET_FIELD("elemtype.shared::cta.b1024.b32", "%1", "n"(1));
        SET_FIELD("interleave_layout.shared::cta.b1024.b32", "%1", "n"(0));
        SET_FIELD("swizzle_mode.shared::cta.b1024.b32", "%1", "n"(Side::SWIZZLE == 128 ? 3 : Side::SWIZZLE / 32));
        SET_FIELD("fill_mode.shared::cta.b1024.b32", "%1", "n"(0));
    }
    __syncwarp();
    asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
                 ::"l"(map), "r"(shared_address(draft)) : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}
// What lies outside the tensor arrives as zeros.
INLINE void copy_box(void* shared, const void* map, const unsigned (&at)[5], Gate& gate) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 ::"r"(shared_address(shared)), "l"(map), "r"(shared_address(&gate)),
                   "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory");
}

// Two numbers rounded into one register, the first in its low half.
INLINE unsigned rounded_pair(float x, float y, BFloat) { unsigned z; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(z) : "f"(x), "f"(y)); return z; }
INLINE unsigned rounded_pair(float x, float y, Half) { unsigned z; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(z) : "f"(x), "f"(y)); return z; }

// The same product as hardware.cuh's multiply_tile, with eight terms.
INLINE void multiply_tile(double (&c)[4], const double (&a)[2][2], const double (&b)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3]) : "d"(a[0][0]), "d"(a[1][0]), "d"(a[0][1]), "d"(a[1][1]), "d"(b[0]), "d"(b[1]));
}

// A warpgroup starts 64 x 16 by 16 x 8 BLOCKS, into sums that each warp holds as multiply_tile does. An operand in
// shared memory is named by a descriptor, and is ACROSS if its terms are not what lies side by side.
#define START_PRODUCT(form, adds, operands, ...) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " form##_AFTER_0 ", 0; " form##_WGMMA " {" form##_SUM_NAMES "}, " operands "; }" \
                 : form##_SUM_OPERANDS(sums) : "r"((int)adds), __VA_ARGS__)
template <bool LEFT_ACROSS, bool RIGHT_ACROSS, unsigned BLOCKS>
INLINE void start_product(float (&sums)[BLOCKS][4], unsigned long long left, unsigned long long right, bool adds) {
    START_PRODUCT(SHARED, adds, SHARED_AFTER_1 ", " SHARED_AFTER_2 ", p, 1, 1, " SHARED_AFTER_3 ", " SHARED_AFTER_4,
                  "l"(left), "l"(right), "n"((int)LEFT_ACROSS), "n"((int)RIGHT_ACROSS));
}
template <bool RIGHT_ACROSS, unsigned BLOCKS>
INLINE void start_product(float (&sums)[BLOCKS][4], const unsigned (&left)[4], unsigned long long right, bool adds) {
    START_PRODUCT(HELD, adds, "{" HELD_AFTER_1 ", " HELD_AFTER_2 ", " HELD_AFTER_3 ", " HELD_AFTER_4 "}, " HELD_AFTER_5 ", p, 1, 1, " HELD_AFTER_6,
                  "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"((int)RIGHT_ACROSS));
}
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// The compiler must not move a use of this register past the instructions around it.
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin(unsigned& x) { asm volatile("" : "+r"(x)::"memory"); }
