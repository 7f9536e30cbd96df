// Any problem of one or two inputs. The shape arrives at run time, so one compilation serves them all.
// Needs: Sum, A, B, Out, Index, INPUTS, RANK, REDUCE, COMBINE, nothing().
constexpr int THREADS = 256, BATCH = 4, FEW_BLOCKS = 64;
// A long running total loses digits, so one that rounds is set aside after this many batches.
constexpr unsigned BATCHES_PER_SUBTOTAL = 256;
constexpr bool HAS_SUBTOTALS = (is_float<Sum> || is_complex<Sum>) && (REDUCE == ADD || REDUCE == LOGADDEXP);

struct Axis { long long extent; unsigned magic, shift; long long strides[3]; };

struct Arguments {
    ScalarBlock<Sum> block;
    const A* a; const B* b; Out* out;
    long long outputs, terms, tiles, split_stride;
    int kept, summed;  // how many axes of each kind; the kept come first
    int lane_bits, lanes_are_neighbours, splits;
    int scaling, conjugate_a, conjugate_b, negate_a, is_plain_copy;
    Axis axes[RANK];
};

// Takes the fastest digit off `index`.
INLINE Index next_digit(Index& index, const Axis& axis) {
    const Index whole = index;
    if constexpr (sizeof(Index) == 4) index = (__umulhi(whole, axis.magic) + (unsigned)whole) >> axis.shift;
    else index = whole / axis.extent;
    return whole - index * (Index)axis.extent;
}

INLINE Sum term(const Arguments& p, A a, B b) {
    const Sum first = conjugated(convert<Sum>(a), p.conjugate_a);
    if constexpr (INPUTS == 1) return negated(first, p.negate_a);
    else return apply<COMBINE>(first, conjugated(convert<Sum>(b), p.conjugate_b));
}

// Reduces terms first, first + step, ..., a few at a time so that their loads overlap.
INLINE Sum reduce_terms(const Arguments& p, const A* a, const B* b, Index first, Index step) {
    Sum sum = nothing(), earlier = nothing();
    unsigned batches = 0;
    for (; first < (Index)p.terms; first += BATCH * step) {
        Index rest[BATCH], at_a[BATCH] = {}, at_b[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++) rest[i] = first + i * step < (Index)p.terms ? first + i * step : first;
#pragma unroll 1
        for (int n = p.kept; n < p.kept + p.summed; n++) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const Index digit = next_digit(rest[i], p.axes[n]);
                at_a[i] += digit * (Index)p.axes[n].strides[0];
                at_b[i] += digit * (Index)p.axes[n].strides[1];
            }
        }
        Sum terms[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) terms[i] = term(p, a[at_a[i]], INPUTS == 2 ? b[at_b[i]] : B{});
#pragma unroll
        for (int i = 1; i < BATCH; i++)  // A subtotal first, which halves the rounding.
            if (first + i * step < (Index)p.terms) terms[0] = apply<REDUCE>(terms[0], terms[i]);
        sum = apply<REDUCE>(sum, terms[0]);
        if (HAS_SUBTOTALS && ++batches % BATCHES_PER_SUBTOTAL == 0) {
            earlier = apply<REDUCE>(earlier, sum);
            sum = nothing();
        }
    }
    return batches < BATCHES_PER_SUBTOTAL ? sum : apply<REDUCE>(earlier, sum);
}

// Each result has 2^lane_bits threads in each of `splits` blocks. All sums run in a fixed order.
extern "C" __global__ void __launch_bounds__(THREADS) general(const __grid_constant__ Arguments p) {
    Sum* const partial = reinterpret_cast<Sum*>(shared_memory);
    const int thread = threadIdx.x, lanes = 1 << p.lane_bits, rows = THREADS >> p.lane_bits;
    const int lane = p.lanes_are_neighbours ? thread & (lanes - 1) : thread >> (8 - p.lane_bits);
    const int row = p.lanes_are_neighbours ? thread >> p.lane_bits : thread & (rows - 1);
    const int split = p.splits > 1 ? blockIdx.x % p.splits : 0;
    const Index first_tile = p.splits > 1 ? blockIdx.x / p.splits : blockIdx.x;

    for (Index tile = first_tile; tile < (Index)p.tiles; tile += gridDim.x) {
        const bool is_real = tile * rows + row < (Index)p.outputs;
        Index rest = is_real ? tile * rows + row : 0, at[3] = {};
#pragma unroll 1
        for (int n = 0; n < p.kept; n++) {
            const Index digit = next_digit(rest, p.axes[n]);
#pragma unroll
            for (int t = 0; t < 3; t++) at[t] += digit * (Index)p.axes[n].strides[t];
        }
        await_predecessor();  // Only now, so that the arguments and this code have arrived by then.
        if (gridDim.x <= FEW_BLOCKS) admit_successor();
        const A* const a = tensor_at<const A>(p.a);
        const B* const b = tensor_at<const B>(p.b);
        Scaling scaling = (Scaling)p.scaling;
        const Scalars<Sum> scalars = p.block.scalars.resolved(scaling);
        Out& out = tensor_at<Out>(p.out)[at[2] + split * p.split_stride];
        if (INPUTS == 1 && p.is_plain_copy) {
            if (is_real) out = convert<Out>(a[at[0]]);
            continue;
        }
        Sum sum = p.summed ? reduce_terms(p, a + at[0], b + at[1], split * lanes + lane, p.splits * lanes)
                           : term(p, a[at[0]], INPUTS == 2 ? b[at[1]] : B{});
        for (int half = lanes / 2; half > 0; half /= 2) {
            if (lane >= half && lane < 2 * half) partial[thread] = sum;
            __syncthreads();
            if (lane < half) sum = apply<REDUCE>(sum, partial[thread + (p.lanes_are_neighbours ? half : half * rows)]);
        }
        if (is_real && lane == 0) out = scalars.finish(scaling, sum, out);
        if (lanes > 1) __syncthreads();
    }
}
