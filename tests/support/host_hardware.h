// Stands in for hardware.cuh. Each thread of a block is a fibre that runs until it must wait.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define INLINE inline
#define OUTLINED
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };
struct Tf32 { unsigned bits; };
static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;

constexpr int MAX_THREADS = 1024, MAX_SHARED = 256 * 1024, STACK = 64 * 1024, MAX_COPIES = 4096;
alignas(16) static unsigned char shared_memory[MAX_SHARED];
static ucontext_t scheduler, fibres[MAX_THREADS];
static unsigned block_threads, faults;

extern "C" __attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void*, void*) { faults++; }

struct Barrier {
    unsigned waiting, generation;
    void wait(unsigned members) {
        const unsigned mine = generation;
        if (++waiting == members) waiting = 0, generation++;
        while (generation == mine) swapcontext(&fibres[threadIdx.x], &scheduler);
    }
};
static Barrier block_barrier, warp_barriers[32];
inline void __syncthreads() { block_barrier.wait(block_threads); }

inline int min(int a, int b) { return a < b ? a : b; }
// Lanes take turns between two rows, so none overwrites what a slower one has still to read.
template <class T> T __shfl_sync(unsigned, T value, int source, int width = 32) {
    static T values[2][MAX_THREADS];
    const unsigned row = warp_barriers[threadIdx.x / 32].generation % 2;
    values[row][threadIdx.x] = value;
    warp_barriers[threadIdx.x / 32].wait(32);
    return values[row][threadIdx.x / width * width + source % width];
}

template <class To, class From> To bits_as(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline void atomicMax(int* place, int value) { *place = value > *place ? value : *place; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
inline float minimum(float a, float b) { return a < b || a != a ? a : b; }
inline float widen(Half x) { return bits_as<_Float16>(x); }
inline float widen(BFloat x) { return bits_as<float>((unsigned)x.bits << 16); }
inline float widen(Tf32 x) { return bits_as<float>(x); }
inline double widen(double x) { return x; }
inline int widen(signed char x) { return x; }
inline Half to_half(double x) { return bits_as<Half>((_Float16)x); }
inline Tf32 to_tf32(float x) { return {(bits_as<unsigned>(x) + 0x1000) & ~0x1fffu}; }
inline BFloat to_bfloat(float x) {
    const unsigned bits = bits_as<unsigned>(x);
    return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

constexpr bool HAS_ASYNC_COPIES = true;
// A copy spoils its destination at once and lands only when awaited, so a missing wait or barrier shows.
struct Copy { void* to; const void* from; unsigned bytes, group; };
static struct { Copy copies[MAX_COPIES]; unsigned first, end, group; } queues[MAX_THREADS];

inline void await_predecessor() {}
inline void admit_successor() {}
inline unsigned short load_2_bytes_ahead(const void* global, bool wanted, unsigned short otherwise) {
    return wanted ? *(const unsigned short*)global : otherwise;
}
template <int BYTES, bool, bool, class T> void copy_async(T* shared, int offset, const T* global, bool wanted) {
    if (!wanted) return;
    shared += offset;
    auto& queue = queues[threadIdx.x];
    faults += ((size_t)shared | (size_t)global) % BYTES != 0 || queue.end - queue.first == MAX_COPIES;
    memset(shared, 0xff, BYTES);
    queue.copies[queue.end++ % MAX_COPIES] = {shared, global, BYTES, queue.group};
}
inline void store_16_bytes(void* global, const unsigned (&words)[4]) {
    faults += (size_t)global % 16 != 0;
    memcpy(global, words, 16);
}
inline void commit_copies() { queues[threadIdx.x].group++; }
template <int PENDING> void await_copies() {
    for (auto& queue = queues[threadIdx.x]; queue.first != queue.end; queue.first++) {
        const Copy& copy = queue.copies[queue.first % MAX_COPIES];
        if (copy.group + PENDING >= queue.group) break;
        memcpy(copy.to, copy.from, copy.bytes);
    }
}

template <class Total, class Factor, int WIDTH>
void multiply_tile(Total (&c)[4], const Factor (&a)[2][WIDTH], const Factor (&b)[WIDTH]) {
    static Total rows[32][16][32], columns[32][8][32];
    const unsigned warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    for (int w = 0; w < WIDTH; w++) {
        for (int h = 0; h < 2; h++) rows[warp][group + 8 * h][quarter * WIDTH + w] = widen(a[h][w]);
        columns[warp][group][quarter * WIDTH + w] = widen(b[w]);
    }
    warp_barriers[warp].wait(32);
    for (int n = 0; n < 4; n++)
        for (int k = 0; k < 4 * WIDTH; k++) c[n] += rows[warp][group + n / 2 * 8][k] * columns[warp][2 * quarter + n % 2][k];
    warp_barriers[warp].wait(32);
}

static bool finished[MAX_THREADS];
static void (*thread_body)();
static void fibre_main() { thread_body(); finished[threadIdx.x] = true; }

// Returns the number of misaligned accesses, and of bytes written past the block's shared memory.
static unsigned run_grid(void (*body)(), unsigned blocks, unsigned row, unsigned threads, unsigned shared_bytes) {
    char* const stacks = (char*)malloc((size_t)threads * STACK);
    thread_body = body, gridDim.x = blocks, blockIdx.y = row, block_threads = threads, faults = 0;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(shared_memory, 0xff, shared_bytes + 4096);
        for (unsigned t = 0; t < threads; t++) {
            getcontext(&fibres[t]);
            fibres[t].uc_stack = {stacks + (size_t)t * STACK, 0, STACK};
            fibres[t].uc_link = &scheduler;
            makecontext(&fibres[t], fibre_main, 0);
            finished[t] = false;
            queues[t].first = queues[t].end = 0;
        }
        // Warps drift apart, each by a few of its own barriers at a turn, so that a missing barrier between warps shows.
        const unsigned warps = (threads + 31) / 32;
        for (unsigned running = threads, turn = blockIdx.x; running; turn++)
            for (unsigned w = 0; w < warps; w++) {
                const unsigned warp = turn % 2 ? warps - 1 - w : w;
                unsigned rounds = 1 + ((turn * 31 + warp) * 2654435761u >> 29);
                for (unsigned met = warp_barriers[warp].generation - 1; met != warp_barriers[warp].generation && rounds--;) {
                    met = warp_barriers[warp].generation;
                    for (unsigned lane = 0; lane < 32; lane++) {
                        threadIdx.x = 32 * warp + (turn % 2 ? 31 - lane : lane);
                        if (threadIdx.x >= threads || finished[threadIdx.x]) continue;
                        swapcontext(&scheduler, &fibres[threadIdx.x]);
                        running -= finished[threadIdx.x];
                    }
                }
            }
        for (unsigned i = 0; i < 4096; i++) faults += shared_memory[shared_bytes + i] != 0xff;
    }
    free(stacks);
    return faults;
}
