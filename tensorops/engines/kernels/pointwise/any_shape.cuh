// A pointwise step whose shape and numbers arrive at run time, so one compilation serves all with the same instructions.
// A thread takes one point. Needs: Sum, Result, RANK, LOADS, NUMBERS, THREADS, evaluate(), divisor.cuh.
struct Walk { int offset, strides[RANK]; };
struct Arguments {
    ScalarBlock<Sum> unused;
    char* tensors[LOADS + 1];
    unsigned long long numbers[NUMBERS + 1][2];
    unsigned points;
    Divisor axes[RANK];
    Walk walks[LOADS + 1];  // The last is the output's.
};

struct Point {
    const Arguments& p;
    int digits[RANK];

    template <class T> INLINE T& at(int n) const {
        int offset = p.walks[n].offset;
#pragma unroll
        for (int axis = 0; axis < RANK; axis++) offset += digits[axis] * p.walks[n].strides[axis];
        return ((T*)p.tensors[n])[offset];
    }
    template <class T> INLINE T number(int n) const { return from_bits<T>(p.numbers[n][0], p.numbers[n][1]); }
};

extern "C" __global__ void __launch_bounds__(THREADS) pointwise(const __grid_constant__ Arguments p) {
    unsigned rest = blockIdx.x * THREADS + threadIdx.x;
    const bool is_inside = rest < p.points;
    Point point{p};
#pragma unroll
    for (int axis = 0; axis < RANK; axis++) point.digits[axis] = p.axes[axis].take(rest);
    await_predecessor();
    if (!is_inside) return;
    Result results[1];
    evaluate(point, results);
    admit_successor();
    point.at<Result>(LOADS) = results[0];
}
