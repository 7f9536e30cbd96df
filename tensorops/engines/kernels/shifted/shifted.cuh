// With three tensors: exp(a - its peak). With six, which are a, b, the product of their exponentials, their peaks and
// the result: the logarithm of that product, or the sum term by term where the product has lost digits.
// Needs: Sum, A, B, Out, Index, TENSORS, RANK, LEAST_PRODUCT, nothing().
constexpr int THREADS = 256, TERMS_PER_SUBTOTAL = 256;

struct Axis { long long extent; unsigned magic, shift; long long strides[TENSORS]; };

struct Arguments {
    unsigned char no_scalars[48];
    void* tensors[TENSORS];
    long long outputs, terms;
    int kept, summed;  // how many axes of each kind; the kept come first
    Axis axes[RANK];
};

// Adds the offsets of element `index` along these axes, in the first COUNT tensors.
template <int COUNT> INLINE void locate(const Arguments& p, int first, int end, Index index, Index* at) {
#pragma unroll 1
    for (int n = first; n < end; n++) {
        const Index whole = index;
        if constexpr (sizeof(Index) == 4) index = (__umulhi(whole, p.axes[n].magic) + (unsigned)whole) >> p.axes[n].shift;
        else index = whole / p.axes[n].extent;
#pragma unroll
        for (int t = 0; t < COUNT; t++) at[t] += (whole - index * (Index)p.axes[n].extent) * (Index)p.axes[n].strides[t];
    }
}

template <class T> INLINE Sum element(const Arguments& p, int tensor, const Index* at) {
    return convert<Sum>(static_cast<const T*>(p.tensors[tensor])[at[tensor]]);
}

INLINE bool is_finite(Sum x) { return x - x == 0; }
INLINE Sum exponential(Sum x) { return sizeof(Sum) == 4 ? expf(x) : exp((double)x); }
INLINE Sum logarithm(Sum x) { return sizeof(Sum) == 4 ? logf(x) : log((double)x); }

// Walks the terms in runs along the first summed axis, so that only each run's start needs divisions.
template <class Take, class EndRun> INLINE void walk(const Arguments& p, const Index* start, Take take, EndRun end_run) {
    const Axis& inner = p.axes[p.kept];
    const Index extent = inner.extent, steps[2] = {(Index)inner.strides[0], (Index)inner.strides[1]};
    for (Index i = 0; i < (Index)p.terms;) {
        Index at[2] = {start[0], start[1]};
        locate<2>(p, p.kept, p.kept + p.summed, i, at);
        const Index left = extent - i % extent;
        const int length = left < TERMS_PER_SUBTOTAL ? (int)left : TERMS_PER_SUBTOTAL;
#pragma unroll 8
        for (int n = 0; n < length; n++, at[0] += steps[0], at[1] += steps[1]) take(element<A>(p, 0, at) + element<B>(p, 1, at));
        end_run();
        i += length;
    }
}

INLINE Sum term_by_term(const Arguments& p, const Index* start) {
    Sum peak = nothing(), subtotal = 0;
    walk(p, start, [&](Sum term) { peak = apply<MAX>(peak, term); }, [] {});
    if (!is_finite(peak)) return peak;
    double total = 0;
    walk(p, start, [&](Sum term) { subtotal += exponential(term - peak); }, [&] { total += subtotal, subtotal = 0; });
    return peak + logarithm(total);
}

extern "C" __global__ void __launch_bounds__(THREADS) shifted(const __grid_constant__ Arguments p) {
    await_predecessor();
    for (Index index = (Index)blockIdx.x * THREADS + threadIdx.x; index < (Index)p.outputs; index += (Index)gridDim.x * THREADS) {
        Index at[TENSORS] = {};
        locate<TENSORS>(p, 0, p.kept, index, at);
        Sum value;
        if constexpr (TENSORS == 3) {
            const Sum peak = element<Sum>(p, 1, at);
            value = exponential(element<A>(p, 0, at) - (is_finite(peak) ? peak : 0));
        } else {
            const Sum product = element<Sum>(p, 2, at), peak = element<Sum>(p, 3, at) + element<Sum>(p, 4, at);
            if (product >= LEAST_PRODUCT && is_finite(peak)) value = peak + logarithm(product);
            else value = product == 0 && peak == nothing() ? peak : term_by_term(p, at);
        }
        static_cast<Out*>(p.tensors[TENSORS - 1])[at[TENSORS - 1]] = convert<Out>(value);
    }
}
