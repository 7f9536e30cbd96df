// Multiplies a dense tensor of real numbers by a power of two, and notes the exponent that makes up for it.
// Needs: Sum, Index, TOP, LARGEST_SHIFT, PLAIN_EXPONENT, ZERO_OFFSET, LOG10_2_HIGH, LOG10_2_LOW.
enum Job { HIGH, DECIMAL, LEVEL, PARTIAL, MEASURE };

struct Arguments {
    unsigned char no_scalars[48];
    const Sum* source; const double* inherited[2]; Sum* target; double* exponent; Sum* peaks;
    long long count;
    int lengths[2], job, is_in_place, headroom;
};

// The largest finite magnitude among the block's share of the values. Every thread gets it.
INLINE Sum peak_of(const Sum* values, Index first, Index count, Index step) {
    Sum peak = 0;
#pragma unroll 8
    for (Index i = first + threadIdx.x; i < count; i += step) {
        const Sum size = finite_size(values[i]);
        if (size > peak) peak = size;
    }
    Sum* const partial = reinterpret_cast<Sum*>(shared_memory);
    partial[threadIdx.x] = peak;
    __syncthreads();
    for (int half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x < half && partial[threadIdx.x + half] > peak) partial[threadIdx.x] = peak = partial[threadIdx.x + half];
        __syncthreads();
    }
    return partial[0];
}

extern "C" __global__ void __launch_bounds__(THREADS) rescale(const __grid_constant__ Arguments p) {
    await_predecessor();
    const Index first = (Index)blockIdx.x * THREADS, step = (Index)gridDim.x * THREADS;
    if (p.job == MEASURE) {
        const Sum peak = peak_of(p.source, first, p.count, step);
        if (threadIdx.x == 0) p.peaks[blockIdx.x] = peak;
        return;
    }
    double given[2] = {}, exponent, factor = 1;
#pragma unroll
    for (int n = 0; n < 2; n++)
        for (int i = 0; i < p.lengths[n]; i++) given[n] += p.inherited[n][i];
    int shift = 0;
    if (p.job == LEVEL) {
        exponent = given[0] > given[1] ? given[0] : given[1];
        if (given[0] != exponent) shift = exponent - given[0] < LARGEST_SHIFT ? (int)(given[0] - exponent) : -LARGEST_SHIFT;
    } else {
        const double peak = gridDim.x > 1 ? peak_of(p.peaks, 0, gridDim.x, THREADS) : peak_of(p.source, 0, p.count, THREADS);
        int level;
        const double fraction = frexp(peak, &level);
        shift = peak == 0 ? 0 : p.job == DECIMAL ? -level : TOP - p.headroom - level;
        exponent = given[0] + given[1] - shift;
        if (peak == 0) {
            exponent = p.job == DECIMAL ? 0 : p.job == PARTIAL ? exponent - ZERO_OFFSET : exponent;
        } else if (p.job == DECIMAL) {
            const double binary = exponent;
            exponent = floor(binary * LOG10_2_HIGH + (binary * LOG10_2_LOW + log10(fraction)) + 1e-14);
            factor = fabs(binary) <= PLAIN_EXPONENT ? ldexp(1.0, (int)binary) / exp10(exponent)
                                                    : exp10(binary * LOG10_2_HIGH - exponent + binary * LOG10_2_LOW);
        }
    }
    if (first + threadIdx.x == 0) *p.exponent = exponent;
    if (p.is_in_place && shift == 0 && factor == 1) return;
    scale(p.source, p.target, p.count, shift, factor);
}
