// What the printed part of an indexed kernel is written in: the arguments, and the values that a thread holds.
// A thread takes BATCH entries at a time, and of the lane REPEATS vectors of WIDTH elements.
// Needs: those three, LANES, TENSORS, MODES, DIGITS, STRIDES, KEEPS, SUMS_LANES, divisor.cuh.
#define EACH(name, count) _Pragma("unroll") for (unsigned name = 0; name < (count); name++)

struct Arguments {
    ScalarBlock<Sum> block;
    void* tensors[TENSORS];  // the inputs, their positions, perhaps the sorting, the output and the workspace
    Index strides[STRIDES];
    Divisor digits[DIGITS];
    Divisor inner, pieces, rows, columns;
    unsigned width, sharer_bits, entries, tasks;
    unsigned run_bits;  // a job that keeps takes a run of entries, and a long segment is cut into runs
    unsigned parts;     // the tasks that come before the segments: one for each run, if any segment can be long
    unsigned spacing_bits, group_bits;  // of a launch that adds parts

    INLINE const unsigned* positions(unsigned tensor) const { return static_cast<const unsigned*>(tensors[tensor]); }
};

// The value of each mode.
struct At { unsigned modes[MODES]; };

struct Batch {
    At at[BATCH][REPEATS];
    bool has_entry[BATCH], has_lanes[REPEATS];
};

template <class T, unsigned COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Packed { T at[COUNT]; };

template <bool HAS_LANE> struct Values {
    Sum at[BATCH][HAS_LANE ? REPEATS * WIDTH : 1];

    INLINE Sum operator()(unsigned entry, unsigned element) const { return at[entry][HAS_LANE ? element : 0]; }
};

// Reads an input at one place of the unrolled modes, which is PLACE + `more` elements in. What does not exist reads as 0.
template <class Input, int PLACE> INLINE Values<Input::HAS_LANE> fetch(const Arguments& arguments, const Batch& batch, Index more = 0) {
    using T = typename Input::Type;
    constexpr unsigned COUNT = Input::HAS_LANE ? WIDTH : 1;
    Values<Input::HAS_LANE> values;
    EACH(u, BATCH) EACH(r, Input::HAS_LANE ? REPEATS : 1) {
        const T* const start = static_cast<const T*>(arguments.tensors[Input::TENSOR]) + (Input::offset(arguments, batch.at[u][r]) + more);
        Packed<T, COUNT> loaded = {};
        if (batch.has_entry[u] && batch.has_lanes[r]) {
            // Told of their alignment, the compiler joins the loads of neighbouring places.
            constexpr int BUNDLE = Input::BUNDLE;
            if constexpr (BUNDLE > 1) loaded.at[0] = reinterpret_cast<const Packed<T, BUNDLE>*>(start)[PLACE / BUNDLE].at[PLACE % BUNDLE];
            else loaded = *reinterpret_cast<const Packed<T, COUNT>*>(start + PLACE);
        }
        EACH(n, COUNT) values.at[u][r * WIDTH + n] = conjugated(convert<Sum>(loaded.at[n]), Input::IS_CONJUGATED);
    }
    return values;
}

// An input that every thread reads whole, such as the coefficients of small indices, is first copied to shared memory.
// Read from global memory, it would take a register for each value throughout the walk.
template <unsigned PLACE> INLINE Values<false> fetch_staged(const Batch& batch) {
    const Sum value = reinterpret_cast<const Packed<Sum, 4>*>(shared_memory)[PLACE / 4].at[PLACE % 4];
    Values<false> values;
    EACH(u, BATCH) values.at[u][0] = batch.has_entry[u] ? value : nothing();
    return values;
}

template <class Input> INLINE void stage(const Arguments& arguments, unsigned place, Index offset) {
    const auto value = static_cast<const typename Input::Type*>(arguments.tensors[Input::TENSOR])[offset];
    reinterpret_cast<Sum*>(shared_memory)[place] = conjugated(convert<Sum>(value), Input::IS_CONJUGATED);
}

INLINE Sum mul(Sum a, Sum b) { return apply<MUL>(a, b); }
INLINE Sum add(Sum a, Sum b) { return apply<ADD>(a, b); }
INLINE Sum mad(Sum a, Sum b, Sum sum) { return accumulate<ADD, MUL>(sum, a, b), sum; }

constexpr unsigned KEPT_ELEMENTS = SUMS_LANES ? 1 : REPEATS * WIDTH;
template <unsigned COUNT> struct Sums { Sum at[KEEPS ? BATCH : 1][KEPT_ELEMENTS][COUNT]; };

// `with_terms` takes an entry, an element and a sum, and gives that sum with the slot's terms added.
template <unsigned SLOT, unsigned COUNT, class Function> INLINE void add_terms(Sums<COUNT>& sums, const Batch& batch, Function with_terms) {
    EACH(u, BATCH) EACH(n, REPEATS * WIDTH) {
        Sum& sum = sums.at[KEEPS ? u : 0][SUMS_LANES ? 0 : n][SLOT];
        // Beyond the lane's end, an infinite factor would turn the zeros into NaN.
        if (!SUMS_LANES || batch.has_lanes[n / WIDTH]) sum = with_terms(u, n, sum);
    }
}
