// Scales the two dense inputs of a step by the shifts that Range in core/exponents.py chooses.
// The jobs run in order, as launches or within a lone block:
//   SPANS   finds the largest and the smallest magnitude of each input
//   PEAKS   finds each input's peak at each index of the shared modes, where several threads share an index
//   TERMS   finds the largest product of two such peaks
//   SCALE   applies the shifts
// PEAKS and TERMS end at once unless the product of the two largest magnitudes leaves too little room.
// Needs: Sum, Index, RANK, TOP, BOTTOM, SLACK.
enum Job { SPANS = 1, PEAKS = 2, TERMS = 4, SCALE = 8 };
constexpr int NONE = -(1 << 20);  // the level of 0, which lies below all others even when one is added to it

struct Axis { long long extent; unsigned magic, shift; long long strides[2]; };

// Blocks combine their records by taking maxima, so a depth is minus the level of the smallest magnitude.
enum Field { TOPS = 0, DEPTHS = 2, LARGEST_TERM = 4, FIELDS };
struct Record { int at[FIELDS]; };

struct Arguments {
    unsigned char no_scalars[48];
    const Sum* sources[2]; const double* exponents[2]; Sum* targets[2]; double* exponent;
    Record* records;  // one for each block, and after them the table of peaks
    long long counts[2], shared, owns[2];
    int ranks[3];  // the axes are the shared ones, and then each input's own
    int has_exponent[2], is_in_place[2], splits, growth, jobs;
    Axis axes[RANK];
};

INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int between(int value, int one_end, int other_end) {
    return smaller(larger(value, smaller(one_end, other_end)), larger(one_end, other_end));
}

INLINE int level_of(Sum size) {
    int level;
    if constexpr (sizeof(Sum) == 4) frexpf(size, &level);
    else frexp(size, &level);
    return size == 0 ? NONE : level;
}

INLINE Record empty_record() { return {{NONE, NONE, NONE, NONE, NONE}}; }

// Every thread gets the maxima of the block's records. Maxima are the same in any order.
INLINE Record across_block(const Record& own) {
    Record& common = *reinterpret_cast<Record*>(shared_memory);
    __syncthreads();
    if (threadIdx.x == 0) common = empty_record();
    __syncthreads();
#pragma unroll
    for (int f = 0; f < FIELDS; f++)
        if (own.at[f] > NONE) atomicMax(&common.at[f], own.at[f]);
    __syncthreads();
    return common;
}

// Only the first COUNT fields are read, since other blocks may be writing the rest.
template <int COUNT> INLINE Record across_grid(const Arguments& p) {
    Record own = empty_record();
    for (unsigned block = threadIdx.x; block < gridDim.x; block += THREADS) {
#pragma unroll
        for (int f = 0; f < COUNT; f++) own.at[f] = larger(own.at[f], p.records[block].at[f]);
    }
    return across_block(own);
}

struct Spans {
    int top[2], low[2], highest[2], lowest[2], lossless;
    bool has_zero, is_tight;

    INLINE Spans(const Record& record, int growth) : has_zero(false) {
#pragma unroll
        for (int n = 0; n < 2; n++) {
            const bool is_zero = record.at[TOPS + n] == NONE;
            top[n] = is_zero ? 0 : record.at[TOPS + n], low[n] = is_zero ? 0 : -record.at[DEPTHS + n];
            highest[n] = larger(TOP - top[n], 0), lowest[n] = smaller(BOTTOM - low[n], 0);
            has_zero |= is_zero;
        }
        lossless = larger(lowest[0] + lowest[1], BOTTOM + 1 - low[0] - low[1]);
        is_tight = lossless > TOP - growth - top[0] - top[1];
    }
};

INLINE Index first_item() { return (Index)blockIdx.x * THREADS + threadIdx.x; }
INLINE Index all_threads() { return (Index)gridDim.x * THREADS; }
INLINE int* table_of_peaks(const Arguments& p) { return reinterpret_cast<int*>(p.records + gridDim.x); }

// In input n, of element `index` along `count` axes.
INLINE Index offset_of(const Arguments& p, int n, int first, int count, Index index) {
    Index offset = 0;
#pragma unroll 1
    for (int axis = first; axis < first + count; axis++) {
        const Index whole = index;
        if constexpr (sizeof(Index) == 4) index = (__umulhi(whole, p.axes[axis].magic) + (unsigned)whole) >> p.axes[axis].shift;
        else index = whole / p.axes[axis].extent;
        offset += (whole - index * (Index)p.axes[axis].extent) * (Index)p.axes[axis].strides[n];
    }
    return offset;
}

// The highest level among one split's share of input n, at one index of the shared modes.
INLINE int peak_at(const Arguments& p, int n, Index shared, Index split) {
    const Sum* const values = p.sources[n] + offset_of(p, n, 0, p.ranks[0], shared);
    Sum peak = 0;
#pragma unroll 4
    for (Index own = split; own < (Index)p.owns[n]; own += p.splits) {
        const Sum size = finite_size(values[offset_of(p, n, p.ranks[0] + n * p.ranks[1], p.ranks[1 + n], own)]);
        peak = size > peak ? size : peak;
    }
    return level_of(peak);
}

INLINE void find_spans(const Arguments& p) {
    Record own = empty_record();
#pragma unroll
    for (int n = 0; n < 2; n++) {
        Sum peak = 0, least = highest<Sum>();
#pragma unroll 8
        for (Index i = first_item(); i < (Index)p.counts[n]; i += all_threads()) {
            const Sum size = finite_size(p.sources[n][i]);
            peak = size > peak ? size : peak;
            least = size > 0 && size < least ? size : least;
        }
        if (peak > 0) own.at[TOPS + n] = level_of(peak), own.at[DEPTHS + n] = -level_of(least);
    }
    own = across_block(own);
    if (threadIdx.x == 0) p.records[blockIdx.x] = own;
    if (p.splits > 1)
        for (Index i = first_item(); i < 2 * (Index)p.shared; i += all_threads()) table_of_peaks(p)[i] = NONE;
}

INLINE void find_peaks(const Arguments& p) {
    const Index shared = first_item() % (Index)p.shared, split = first_item() / (Index)p.shared;
    if (split >= p.splits) return;
#pragma unroll
    for (int n = 0; n < 2; n++) {
        const int peak = peak_at(p, n, shared, split);
        if (peak > NONE) atomicMax(&table_of_peaks(p)[2 * shared + n], peak);
    }
}

INLINE void find_largest_term(const Arguments& p) {
    Record own = empty_record();
    for (Index shared = first_item(); shared < (Index)p.shared; shared += all_threads()) {
        int term = 0;
#pragma unroll
        for (int n = 0; n < 2; n++) term += p.splits > 1 ? table_of_peaks(p)[2 * shared + n] : peak_at(p, n, shared, 0);
        own.at[LARGEST_TERM] = larger(own.at[LARGEST_TERM], term);
    }
    own = across_block(own);
    if (threadIdx.x == 0) p.records[blockIdx.x].at[LARGEST_TERM] = own.at[LARGEST_TERM];
}

INLINE void apply_shifts(const Arguments& p) {
    const Record record = across_grid<FIELDS>(p);
    const Spans s(record, p.growth);
    const int largest = s.is_tight && p.ranks[0] ? larger(record.at[LARGEST_TERM], s.low[0] + s.low[1]) : s.top[0] + s.top[1];
    const int slack = s.has_zero ? 0 : SLACK, wanted = larger(larger(largest, -largest) > slack ? -largest : 0, s.lossless);
    const int total = smaller(wanted, smaller(s.highest[0] + s.highest[1], TOP - p.growth - largest));

    double given[2];
    int plain[2];
#pragma unroll
    for (int n = 0; n < 2; n++) {
        given[n] = p.has_exponent[n] ? *p.exponents[n] : 0;
        plain[n] = given[n] > s.highest[n] ? s.highest[n] : given[n] < NONE ? NONE : (int)given[n];
    }
    const int even = (total + s.top[1] - s.top[0]) >> 1;
    int first = larger(even, -even) > SLACK ? even : 0;
    if (s.lowest[0] + s.lowest[1] > total) first = between(first, plain[0], total - plain[1]);
    first = between(first, s.lowest[0], total - s.lowest[1]);
    first = between(first, total - s.highest[1], s.highest[0]);

    if (first_item() == 0) *p.exponent = given[0] + given[1] - total;
#pragma unroll
    for (int n = 0; n < 2; n++) {
        const int shift = n ? total - first : first;
        if (shift || !p.is_in_place[n]) scale(p.sources[n], p.targets[n], p.counts[n], shift, 1);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) balance(const __grid_constant__ Arguments p) {
    await_predecessor();
    if (p.jobs & SPANS) find_spans(p);
    __syncthreads();
    if (p.jobs & (PEAKS | TERMS) && Spans(across_grid<LARGEST_TERM>(p), p.growth).is_tight) {
        if (p.jobs & PEAKS) find_peaks(p);
        __syncthreads();
        if (p.jobs & TERMS) find_largest_term(p);
        __syncthreads();
    }
    if (p.jobs & SCALE) apply_shifts(p);
}
