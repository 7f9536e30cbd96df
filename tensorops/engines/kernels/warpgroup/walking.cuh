// How threads share a tile, and read tensors along it.
// A tile has two indices, `own` and `term`. In the result's tile they are the row and the column.

#define EACH(i, count) _Pragma("unroll") for (unsigned i = 0; i < (count); i++)

template <class T, unsigned COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector { T at[COUNT]; };

template <class T, unsigned COUNT> INLINE void store_vector(void* global, const Vector<T, COUNT>& vector) {
    if constexpr (sizeof vector == 16) store_16_bytes(global, reinterpret_cast<const unsigned (&)[4]>(vector));
    else *static_cast<Vector<T, COUNT>*>(global) = vector;
}

// The tile's first element.
struct Corner { unsigned batch, own, term; };

// Each thread takes runs of RUN elements, and neighbouring lanes take neighbouring runs.
template <class Shape> struct Walk {
    static constexpr bool TERMS_FIRST = Shape::TERMS_FIRST;
    static constexpr unsigned RUN = Shape::RUN, ACROSS = Shape::ACROSS, DOWN = Shape::THREADS / ACROSS;
    static constexpr unsigned RUNS = (TERMS_FIRST ? Shape::TERMS : Shape::OWN) / RUN, LINES = TERMS_FIRST ? Shape::OWN : Shape::TERMS;
    static constexpr unsigned STEPS = (RUNS + ACROSS - 1) / ACROSS, COUNT = STEPS * ((LINES + DOWN - 1) / DOWN);

    static INLINE unsigned run(unsigned n) { return threadIdx.x % ACROSS + n % STEPS * ACROSS; }
    static INLINE unsigned line(unsigned n) { return threadIdx.x % Shape::THREADS / ACROSS + n / STEPS * DOWN; }
    static INLINE bool has(unsigned n) { return (RUNS % ACROSS == 0 || run(n) < RUNS) && (LINES % DOWN == 0 || line(n) < LINES); }
    // The place in the tile of element e of the thread's run n.
    static INLINE unsigned own(unsigned n, unsigned e = 0) { return TERMS_FIRST ? line(n) : run(n) * RUN + e; }
    static INLINE unsigned term(unsigned n, unsigned e = 0) { return TERMS_FIRST ? run(n) * RUN + e : line(n); }

    static INLINE bool is_inside(Corner corner, unsigned n, unsigned e = 0) {
        return (!Shape::OWN_OVERHANGS || corner.own + own(n, e) < Shape::ALL_OWN) &&
               (!Shape::TERMS_OVERHANG || corner.term + term(n, e) < Shape::ALL_TERMS);
    }
    template <class Tensor> static INLINE auto* address(const Arguments& arguments, Corner corner, unsigned n, unsigned e = 0) {
        return Tensor::start(arguments) + (Tensor::batch(corner.batch) + Tensor::own(corner.own + own(n, e)) + Tensor::term(corner.term + term(n, e)));
    }
};

// A thread's share of the elementwise product of some tensors. Outside them it is zero.
template <class Shape, class Tensors> struct Share;
template <class Shape> struct Share<Shape, List<>> {
    INLINE void fetch(const Arguments&, Corner, unsigned = 0) {}
    static INLINE void announce(const Arguments&, Corner) {}
    INLINE Sum times(Sum value, unsigned, unsigned) const { return value; }
};
template <class Shape, class Tensor, class... Others> struct Share<Shape, List<Tensor, Others...>> {
    using W = Walk<Shape>;
    // One load serves SPAN elements of a run: they lie side by side, or are all the same one.
    static constexpr unsigned SPAN = Tensor::SPAN, WIDTH = Tensor::IS_CONSTANT ? 1 : SPAN;
    using Loaded = Vector<typename Tensor::Type, WIDTH>;
    Loaded loaded[W::COUNT][W::RUN / SPAN];
    Share<Shape, List<Others...>> others;

    // The tile may be cut short, at `terms`.
    INLINE void fetch(const Arguments& arguments, Corner corner, unsigned terms = Shape::TERMS) {
        EACH(n, W::COUNT) EACH(l, W::RUN / SPAN) {
            loaded[n][l] = {};
            if (W::has(n) && (terms == Shape::TERMS || W::term(n) < terms) && W::is_inside(corner, n, l * SPAN))
                loaded[n][l] = *reinterpret_cast<const Loaded*>(W::template address<Tensor>(arguments, corner, n, l * SPAN));
        }
        others.fetch(arguments, corner, terms);
    }
    // Has the second-level cache fetch what `fetch` will read.
    static INLINE void announce(const Arguments& arguments, Corner corner) {
        if constexpr (!Tensor::IS_CONSTANT)
            EACH(n, W::COUNT) if (W::has(n) && W::is_inside(corner, n)) fetch_ahead(W::template address<Tensor>(arguments, corner, n));
        decltype(others)::announce(arguments, corner);
    }
    INLINE auto first(unsigned n, unsigned e) const { return conjugated(loaded[n][e / SPAN].at[e % WIDTH], Tensor::CONJUGATED); }
    INLINE Sum times(Sum value, unsigned n, unsigned e) const { return others.times(apply<MUL>(value, convert<Sum>(first(n, e))), n, e); }
    // A lone tensor's element keeps its type.
    INLINE auto at(unsigned n, unsigned e) const {
        if constexpr (sizeof...(Others) == 0) return first(n, e);
        else return others.times(convert<Sum>(first(n, e)), n, e);
    }
};

template <class Tensor> INLINE Sum element_of(const Arguments& arguments, Corner at) {
    const Index offset = Tensor::batch(at.batch) + Tensor::own(at.own) + Tensor::term(at.term);
    return convert<Sum>(conjugated(Tensor::start(arguments)[offset], Tensor::CONJUGATED));
}
// One element of the same product, times a value.
template <class... Tensors> INLINE Sum times_elements(Sum value, List<Tensors...>, const Arguments& arguments, Corner at) {
    ((value = apply<MUL>(value, element_of<Tensors>(arguments, at))), ...);
    return value;
}
