// What the kernels that multiply matrices share: copies to shared memory, and products on the units for doubles.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

constexpr int PARTS = is_complex<Sum> ? 2 : 1;

// For global memory. Written plainly, the compiler would regroup the sum, and take twice the instructions.
template <class T> INLINE T* element_at(T* start, Index offset) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Index) == 4) {
        unsigned long long place;
        asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(place) : "r"((int)offset), "n"((int)sizeof(T)), "l"(__cvta_generic_to_global(start)));
        return static_cast<T*>(__cvta_global_to_generic(place));
    }
#endif
    return start + offset;
}

// Starts to copy an element, or writes a zero in its place.
template <class T> INLINE void fetch(Sum* shared, int place, const T* global, bool is_wanted) {
    if constexpr (HAS_ASYNC_COPIES && same<T, Sum> && sizeof(T) >= 4) {
#ifdef __CUDA_ARCH__
        asm volatile("{ .reg .pred p; setp.eq.b32 p, %3, 0; cp.async.ca.shared.global [%0], [%1], %2, p; }"
                     ::"r"((unsigned)__cvta_generic_to_shared(shared) + place * (int)sizeof(T)), "l"(global),
                       "n"((int)sizeof(T)), "r"((int)is_wanted));
#else
        copy_async<sizeof(T), true, false>(shared, place, global, is_wanted);
        if (!is_wanted) shared[place] = Sum{};
#endif
    } else {
        shared[place] = is_wanted ? convert<Sum>(*global) : Sum{};
    }
}
INLINE void end_fetches() { if constexpr (HAS_ASYNC_COPIES) commit_copies(); }
template <int PENDING> INLINE void await_fetches() { if constexpr (HAS_ASYNC_COPIES) await_copies<PENDING>(); }

// A number as the matrix units take it.
struct Factor {
    double parts[PARTS];

    template <class T> static INLINE Factor of(T value, bool conjugate) {
        if constexpr (is_complex<T>) return {{value.re, conjugated(value, conjugate).im}};
        else return {{value}};
    }
};

// A warp's 16 x 8 sums. Lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8.
struct Fragment {
    double parts[PARTS][4];

    // Adds four terms. The lane gives term t of its two rows, and of column g.
    INLINE void add(const Factor& upper, const Factor& lower, const Factor& column) {
        EACH(p, PARTS) EACH(q, PARTS) {
            const double left[2][1] = {{upper.parts[p]}, {lower.parts[p]}};
            const double right[1] = {p && q ? -column.parts[q] : column.parts[q]};
            multiply_tile(parts[p ^ q], left, right);
        }
    }
    template <class T> INLINE T value(int n) const {
        if constexpr (is_complex<T>) return convert<T>(Complex<double>{parts[0][n], parts[1][n]});
        else return (T)parts[0][n];
    }
};
