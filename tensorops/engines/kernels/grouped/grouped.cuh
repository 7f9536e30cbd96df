// Many matrix products of different sizes in one launch. A block computes one tile of one product.
// `group` prints what this file needs: Sum, A, B, Out, SCALING and SIDE. A thread holds SIDE x SIDE sums.
constexpr int THREADS = 64, TILE = 8 * SIDE, DEPTH = 16, PITCH = TILE + 4;

struct Matrix { long long row_stride, column_stride; };
struct Product { long long rows, columns, terms, conjugate_a, conjugate_b; Matrix a, b, c; };
struct Job { unsigned product, tile; };

struct Arguments {
    ScalarBlock<Sum> block;
    const A* const* a; const B* const* b; Out* const* c;
    const Product* products; const Job* jobs;
};

// Copies TILE x DEPTH elements to shared[term][line], with neighbouring threads along the smaller stride.
template <class T>
INLINE void stage(Sum* shared, const T* from, long long line_stride, long long term_stride,
                  long long lines, long long terms, bool conjugate) {
    const bool along_terms = term_stride * term_stride < line_stride * line_stride;
#pragma unroll
    for (int i = threadIdx.x; i < TILE * DEPTH; i += THREADS) {
        const int line = along_terms ? i / DEPTH : i % TILE, term = along_terms ? i % DEPTH : i / TILE;
        shared[term * PITCH + line] = line < lines && term < terms
            ? conjugated(convert<Sum>(from[line * line_stride + term * term_stride]), conjugate) : nothing();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) grouped(const __grid_constant__ Arguments arguments) {
    await_predecessor();
    Sum* const left = reinterpret_cast<Sum*>(shared_memory);
    Sum* const right = left + DEPTH * PITCH;
    const Job job = arguments.jobs[blockIdx.x];
    const Product p = arguments.products[job.product];
    const unsigned across = (p.columns + TILE - 1) / TILE;
    const long long top = (long long)(job.tile / across) * TILE, side = (long long)(job.tile % across) * TILE;
    const A* const a = arguments.a[job.product] + top * p.a.row_stride;
    const B* const b = arguments.b[job.product] + side * p.b.column_stride;
    const int row = threadIdx.x / 8 * SIDE, column = threadIdx.x % 8;

    Sum sums[SIDE][SIDE] = {};
    for (long long first = 0; first < p.terms; first += DEPTH) {
        __syncthreads();
        stage(left, a + first * p.a.column_stride, p.a.row_stride, p.a.column_stride,
              p.rows - top, p.terms - first, p.conjugate_a);
        stage(right, b + first * p.b.row_stride, p.b.column_stride, p.b.row_stride,
              p.columns - side, p.terms - first, p.conjugate_b);
        __syncthreads();
#pragma unroll 4
        for (int term = 0; term < DEPTH; term++) {
#pragma unroll
            for (int n = 0; n < SIDE * SIDE; n++)
                accumulate<ADD, MUL>(sums[n / SIDE][n % SIDE],
                                     left[term * PITCH + row + n / SIDE], right[term * PITCH + column + n % SIDE * 8]);
        }
    }

    Scaling scaling = SCALING;
    const Scalars<Sum> scalars = arguments.block.scalars.resolved(scaling);
#pragma unroll
    for (int n = 0; n < SIDE * SIDE; n++) {
        const long long i = top + row + n / SIDE, j = side + column + n % SIDE * 8;
        if (i >= p.rows || j >= p.columns) continue;
        Out& out = arguments.c[job.product][i * p.c.row_stride + j * p.c.column_stride];
        out = scalars.finish(scaling, sums[n / SIDE][n % SIDE], out);
    }
}
