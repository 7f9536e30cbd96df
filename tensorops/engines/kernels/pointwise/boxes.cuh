// A pointwise step whose shape is compiled in. A block takes one box of the result, and a thread some of its points.
// A tensor that threads would not walk along is staged: its part of the box passes through shared memory in its own order.
// Needs: Sum, Index, Grid, Output, Result, the inputs' structs, STAGED_INPUTS, evaluate(), and the constants that they use.
struct Arguments { ScalarBlock<Sum> unused; char* tensors[TENSORS]; };

// A job is a box of the kept modes, and a round is a box of the summed ones.
template <class T> INLINE typename T::Type* box_in(const Arguments& p, unsigned job, unsigned round) {
    return (typename T::Type*)p.tensors[T::SOURCE] + T::box(job, round);
}

template <class T> INLINE typename T::Type* staged() { return (typename T::Type*)(shared_memory + T::SHARED_OFFSET); }

struct Point {
    const Arguments& p;
    unsigned job, round, point;

    // The offset counts elements in shared memory if the tensor is staged.
    template <class T> INLINE typename T::Type load(Index offset) const {
        if constexpr (T::STAGED) return staged<T>()[T::point(point) + offset];
        else return box_in<T>(p, job, round)[T::point(point) + offset];
    }
};

template <class T> INLINE void fetch(const Arguments& p, unsigned job, unsigned round) {
    using Type = typename T::Type;
    const Type* const box = box_in<T>(p, job, round);
#pragma unroll T::UNROLLED
    for (unsigned first = 0; first < T::STAGED; first += THREADS) {
        const unsigned i = first + threadIdx.x;
        const bool is_wanted = i < T::STAGED && T::is_inside(job, round, i);
        if constexpr (HAS_ASYNC_COPIES && sizeof(Type) >= 4)
            copy_async<sizeof(Type), true, false>(staged<T>(), T::in_shared(i), box + T::in_memory(i), is_wanted);
        else if (is_wanted) staged<T>()[T::in_shared(i)] = box[T::in_memory(i)];
    }
}

template <class... Inputs> INLINE void fetch_all(const Arguments& p, unsigned job, unsigned round) {
    if constexpr (sizeof...(Inputs) > 0) {
        if (Grid::ROUNDS > 1) __syncthreads();
        (fetch<Inputs>(p, job, round), ...);
        if constexpr (HAS_ASYNC_COPIES) commit_copies(), await_copies<0>();
        __syncthreads();
    }
}

INLINE unsigned point_of(int item) { return threadIdx.x + item * THREADS; }

INLINE bool is_inside(unsigned job, unsigned round, int item) {
    return point_of(item) < Grid::POINTS && Grid::is_inside(job, round, point_of(item));
}

// A point outside the grid computes the box's first one, so that no branch keeps the loads of several points apart.
INLINE void compute(const Arguments& p, unsigned job, unsigned round, Result (&results)[ITEMS][RESULTS]) {
    fetch_all<STAGED_INPUTS>(p, job, round);
#pragma unroll
    for (int item = 0; item < ITEMS; item++)
        evaluate(Point{p, job, round, is_inside(job, round, item) ? point_of(item) : 0}, results[item]);
}

template <class T> INLINE void write(const Arguments& p, unsigned job) {
    Result results[ITEMS][RESULTS];
    compute(p, job, 0, results);
    admit_successor();
    Result* const box = box_in<T>(p, job, 0);
    if (T::STAGED) __syncthreads();  // The output takes the inputs' place in shared memory.
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        if (!is_inside(job, 0, item)) continue;
#pragma unroll
        for (int n = 0; n < RESULTS; n++) (T::STAGED ? staged<T>() : box)[T::point(point_of(item)) + T::result(n)] = results[item][n];
    }
    if constexpr (T::STAGED > 0) {
        __syncthreads();
#pragma unroll T::UNROLLED
        for (unsigned first = 0; first < T::STAGED; first += THREADS)
            if (const unsigned i = first + threadIdx.x; i < T::STAGED && T::is_inside(job, 0, i)) box[T::in_memory(i)] = staged<T>()[T::in_shared(i)];
    }
}

// Each point of the box has a total over the rounds of one part. Those of one result are then added in pairs.
template <class T> INLINE void add_up(const Arguments& p, unsigned job, unsigned part) {
    Result totals[ITEMS] = {};
    const unsigned end = (part + 1ull) * Grid::ROUNDS / PARTS;
    for (unsigned round = 1ull * part * Grid::ROUNDS / PARTS; round < end; round++) {
        Result results[ITEMS][RESULTS];
        compute(p, job, round, results);
#pragma unroll
        for (int item = 0; item < ITEMS; item++)
            if (is_inside(job, round, item)) totals[item] = apply<ADD>(totals[item], results[item][0]);
    }
    admit_successor();
    Result* const sums = (Result*)shared_memory;
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; item++)
        if (point_of(item) < Grid::POINTS) sums[T::among_sums(point_of(item))] = totals[item];
    for (unsigned left = Grid::POINTS / T::KEPT; left > 1; left = (left + 1) / 2) {
        __syncthreads();
        for (unsigned i = threadIdx.x; i < left / 2 * T::KEPT; i += THREADS) sums[i] = apply<ADD>(sums[i], sums[i + (left + 1) / 2 * T::KEPT]);
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < T::KEPT; i += THREADS)
        if (T::is_inside(job, 0, i)) box_in<T>(p, job, 0)[(Index)part * T::PART_STRIDE + T::in_memory(i)] = sums[i];
}

template <class T> INLINE void run(const Arguments& p) {
    if constexpr (SUMS) add_up<T>(p, blockIdx.x % Grid::JOBS, blockIdx.x / Grid::JOBS);
    else write<T>(p, blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) pointwise(const __grid_constant__ Arguments p) {
    await_predecessor();
    run<Output>(p);
}
