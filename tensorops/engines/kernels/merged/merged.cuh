// Many tiny steps in one launch. Each block works through one strand of the table, step after step,
// and keeps what only that strand reads in shared memory. Such steps are all waiting, so the block first fetches its
// part of the table and its small inputs, all at once.
// Table.specs prints what this file needs: Sum, ADDRESSES, ROWS, SCALING, REDUCE, COMBINE, nothing().
constexpr unsigned THREADS = 512, WARPS = THREADS / 32, IS_ADDRESS = 0x8000, BATCH = 4;

// A strand's rows are its fetches, and then its steps.
struct Strand { unsigned first, fetches, rows; };
struct Fetch { unsigned address, place, elements; };
// A place names one of the addresses, or else an offset in shared memory in units of 16 bytes.
// In the table, a step's row is followed by a row for each of its axes.
struct alignas(16) Step { unsigned short outputs, places[3]; unsigned char terms, kept, summed, inputs, conjugate[2]; };
// An offset is the sum, over the axes, of a stride times a quotient of the index.
// `magic` is 2^31 over the divisor, rounded up, so that a multiplication gives the quotient.
struct alignas(16) Axis { unsigned magic, strides[3]; };
union alignas(16) Row { Strand strand; Fetch fetch; Step step; Axis axis; };

struct Arguments { ScalarBlock<Sum> block; Sum* addresses[ADDRESSES]; Row rows[ROWS]; };

// Shared memory starts with a copy of the strand's rows.
INLINE Row* own_rows() { return reinterpret_cast<Row*>(shared_memory); }
INLINE Sum* in_shared(unsigned place) { return reinterpret_cast<Sum*>(own_rows() + ROWS + place); }
INLINE Sum* tensor(const Arguments& p, unsigned place) { return place & IS_ADDRESS ? p.addresses[place - IS_ADDRESS] : in_shared(place); }

// A warp to each input.
template <class T> INLINE void fetch_inputs(const Arguments& p, unsigned count) {
    constexpr bool IS_ASYNC = HAS_ASYNC_COPIES && sizeof(T) >= 4;
    for (unsigned row = threadIdx.x / 32; row < count; row += WARPS) {
        const Fetch fetch = own_rows()[row].fetch;
        const T* const from = p.addresses[fetch.address];
        T* const to = in_shared(fetch.place);
        for (unsigned n = threadIdx.x % 32; n < fetch.elements; n += 32) {
            if constexpr (IS_ASYNC) copy_async<sizeof(T), true, false>(to, n, from + n, true);
            else to[n] = from[n];
        }
    }
    if constexpr (IS_ASYNC) commit_copies(), await_copies<0>();
    __syncthreads();
}

INLINE Sum reduce_terms(const Step& step, const Row* axes, const Sum* a, const Sum* b) {
    Sum sum = nothing();
#pragma unroll 1
    for (unsigned first = 0; first < step.terms; first += BATCH) {
        unsigned at_a[BATCH] = {}, at_b[BATCH] = {};
#pragma unroll 2
        for (unsigned n = 0; n < step.summed; n++) {
            const Axis axis = axes[n].axis;
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) {
                const unsigned quotient = __umulhi(first + i < step.terms ? 2 * (first + i) : 0, axis.magic);
                at_a[i] += quotient * axis.strides[0];
                at_b[i] += quotient * axis.strides[1];
            }
        }
        Sum x[BATCH], y[BATCH];
#pragma unroll
        for (unsigned i = 0; i < BATCH; i++) x[i] = a[(int)at_a[i]], y[i] = b[(int)at_b[i]];
#pragma unroll
        for (unsigned i = 0; i < BATCH; i++) {
            Sum term = conjugated(x[i], step.conjugate[0]);
            if (step.inputs == 2) term = apply<COMBINE>(term, conjugated(y[i], step.conjugate[1]));
            if (first + i < step.terms) sum = first + i ? apply<REDUCE>(sum, term) : term;
        }
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) merged(const __grid_constant__ Arguments p) {
    const Strand strand = p.rows[blockIdx.x].strand;
    // A warp's lanes read arguments one after another, so each warp takes only a few rows.
    for (unsigned row = threadIdx.x / 32 * 4 + threadIdx.x % 32; threadIdx.x % 32 < 4 && row < strand.rows; row += WARPS * 4)
        own_rows()[row] = p.rows[strand.first + row];
    __syncthreads();
    admit_successor();
    await_predecessor();
    fetch_inputs<Sum>(p, strand.fetches);
#pragma unroll 1
    for (unsigned row = strand.fetches; row < strand.rows;) {
        const Step step = own_rows()[row].step;
        const Row* const axes = own_rows() + row + 1;
        row += 1 + step.kept + step.summed;
        // Only a strand's last step scales.
        Scaling scaling = SCALING;
        const Scalars<Sum> scalars = p.block.scalars.resolved(scaling);
        if (row < strand.rows) scaling = UNSCALED;
#pragma unroll 1
        for (unsigned index = threadIdx.x; index < step.outputs; index += THREADS) {
            unsigned at[3] = {};
#pragma unroll 4
            for (unsigned n = 0; n < step.kept; n++) {
                const Axis axis = axes[n].axis;
                const unsigned quotient = __umulhi(2 * index, axis.magic);
#pragma unroll
                for (int t = 0; t < 3; t++) at[t] += quotient * axis.strides[t];
            }
            const Sum sum = reduce_terms(
                step, axes + step.kept, tensor(p, step.places[0]) + (int)at[0], tensor(p, step.places[1]) + (int)at[1]);
            Sum& out = tensor(p, step.places[2])[(int)at[2]];
            out = scalars.finish(scaling, sum, out);
        }
        __syncthreads();
    }
}
