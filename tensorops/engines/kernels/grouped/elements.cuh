// The method ELEMENTS. A block takes a stretch of a product's batch, and so many lanes share each element's sum.
// Needs: table.cuh, THREADS, and Wide, the type of the sums.

// The lane's share of a sum.
INLINE Wide lane_sum(const Arguments& arguments, const Job& job, int element, int lane) {
    const bool has_b = arguments.input_count > 1;
    Wide sum = {};
    for (Span rest = job.spans[TERMS]; rest.count > 0; rest.group++, rest.first = 0) {
        const int count = min(arguments.size(rest.group) - rest.first, rest.count), end = rest.first + count;
        const Block in_a = arguments.block(job, IN_A, job.spans[ROWS].group, rest.group);
        const Block in_b = has_b ? arguments.block(job, IN_B, job.spans[COLUMNS].group, rest.group) : in_a;
        const Sum* const a = arguments.start<const Sum>(job, IN_A, in_a, element);
        const Sum* const b = has_b ? arguments.start<const Sum>(job, IN_B, in_b, element) : a;
        const auto add = [&](Index at_a, Index at_b) {
            const Wide left = convert<Wide>(conjugated(a[at_a], arguments.is_conjugated[0]));
            if (has_b) accumulate<ADD, MUL>(sum, left, convert<Wide>(conjugated(b[at_b], arguments.is_conjugated[1])));
            else sum = apply<ADD>(sum, left);
        };
        if (arguments.digits[TERMS] > 1) {
            for (int term = rest.first + lane; term < end; term += arguments.lanes)
                add(arguments.offset(in_a, TERMS, rest.group, term), arguments.offset(in_b, TERMS, rest.group, term));
        } else {
            const Index a_stride = arguments.stride(in_a, TERMS, 0), b_stride = arguments.stride(in_b, TERMS, 0);
#pragma unroll 4
            for (int term = rest.first + lane; term < end; term += arguments.lanes) add(term * a_stride, term * b_stride);
        }
        rest.count -= (count + STAGE - 1) / STAGE * STAGE;
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) grouped_elements(const __grid_constant__ Arguments arguments) {
    Wide* const shares = reinterpret_cast<Wide*>(shared_memory) + threadIdx.x;
    const Job job = arguments.job();
    const Block block = arguments.block(job, IN_C, job.spans[ROWS].group, job.spans[COLUMNS].group);
    const int lanes = arguments.lanes, lane = threadIdx.x % lanes, count = job.spans[BATCH].count;
    await_predecessor();
    const Finishing finishing(arguments);
    for (int first = 0; first < count; first += THREADS / lanes) {
        const int element = first + threadIdx.x / lanes;
        Wide sum = element < count ? lane_sum(arguments, job, element, lane) : Wide{};
        for (int half = lanes / 2; half; half /= 2) {
            if (lane >= half && lane < 2 * half) *shares = sum;
            __syncthreads();
            if (lane < half) sum = apply<ADD>(sum, shares[half]);
        }
        if (lanes > 1) __syncthreads();
        if (element < count && lane == 0) finishing.write(*arguments.result(job, block, element), convert<Sum>(sum));
    }
}
