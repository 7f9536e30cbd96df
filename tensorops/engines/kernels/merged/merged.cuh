// Many tiny steps in one launch. Each block works through one strand of the table, step after step,
// and keeps what only that strand reads in shared memory.
// Table.specs prints what this file needs: Sum, ADDRESSES, ROWS, REDUCE, COMBINE, nothing().
constexpr unsigned THREADS = 512, IS_ADDRESS = 0x8000, BATCH = 4;

struct Strand { unsigned first, end; };
// A place names one of the addresses, or else an offset in shared memory in units of 16 bytes.
// In the table, a step's row is followed by a row for each of its axes.
struct Step { unsigned short outputs, places[3]; unsigned char terms, kept, summed, inputs, conjugate[2]; };
// An offset is the sum, over the axes, of a stride times a quotient of the index.
// `magic` is 2^31 over the divisor, rounded up, so that a multiplication gives the quotient.
struct Axis { unsigned magic, strides[3]; };
union alignas(16) Row { Strand strand; Step step; Axis axis; };

struct Arguments { unsigned char no_scalars[48]; Sum* addresses[ADDRESSES]; Row rows[ROWS]; };

INLINE Sum* tensor(const Arguments& p, unsigned place) {
    return place & IS_ADDRESS ? p.addresses[place - IS_ADDRESS] : reinterpret_cast<Sum*>(shared_memory + 16 * place);
}

INLINE Sum reduce_terms(const Step& step, const Row* axes, const Sum* a, const Sum* b) {
    Sum sum = nothing();
#pragma unroll 1
    for (unsigned first = 0; first < step.terms; first += BATCH) {
        unsigned at_a[BATCH] = {}, at_b[BATCH] = {};
#pragma unroll 1
        for (unsigned n = 0; n < step.summed; n++) {
#pragma unroll
            for (unsigned i = 0; i < BATCH; i++) {
                const unsigned quotient = __umulhi(first + i < step.terms ? 2 * (first + i) : 0, axes[n].axis.magic);
                at_a[i] += quotient * axes[n].axis.strides[0];
                at_b[i] += quotient * axes[n].axis.strides[1];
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
    await_predecessor<true>();
    const Strand strand = p.rows[blockIdx.x].strand;
#pragma unroll 1
    for (unsigned row = strand.first; row < strand.end;) {
        const Step& step = p.rows[row].step;
        const Row* const axes = p.rows + row + 1;
#pragma unroll 1
        for (unsigned index = threadIdx.x; index < step.outputs; index += THREADS) {
            unsigned at[3] = {};
#pragma unroll 1
            for (unsigned n = 0; n < step.kept; n++) {
                const unsigned quotient = __umulhi(2 * index, axes[n].axis.magic);
#pragma unroll
                for (int t = 0; t < 3; t++) at[t] += quotient * axes[n].axis.strides[t];
            }
            tensor(p, step.places[2])[(int)at[2]] = reduce_terms(
                step, axes + step.kept, tensor(p, step.places[0]) + (int)at[0], tensor(p, step.places[1]) + (int)at[1]);
        }
        row += 1 + step.kept + step.summed;
        __syncthreads();
    }
}
