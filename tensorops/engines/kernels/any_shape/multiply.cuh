// Any product of two tensors that sums nothing. A box is small enough for the first-level cache to serve its reads,
// in whatever order they come.
// Needs: Sum, A, B, Out, ITEMS, WIDTH.
struct Arguments {
    ScalarBlock<Sum> block;
    const A* a; const B* b; Out* out;
    int scaling, conjugate_a, conjugate_b;
    // If an item is a vector of the result, an input either runs along it or has one value for all of it.
    int is_in_vectors, a_runs_along, b_runs_along;
    Walk walk;
};

template <class T, int COUNT> struct alignas(COUNT * sizeof(T)) Vector { T at[COUNT]; };

template <int COUNT, class T> INLINE Vector<T, COUNT> load_item(const T* from, bool runs_along) {
    if (COUNT == 1 || runs_along) return *reinterpret_cast<const Vector<T, COUNT>*>(from);
    Vector<T, COUNT> item;
#pragma unroll
    for (int n = 0; n < COUNT; n++) item.at[n] = *from;
    return item;
}

template <int HELD, int COUNT> INLINE void multiply_boxes(const Arguments& p) {
    const Places<HELD> places(p.walk, false);
    await_predecessor();
    for (unsigned number = blockIdx.x; number < p.walk.boxes; number += gridDim.x) {
        const Box box(p.walk, number);
        Vector<A, COUNT> a[HELD] = {};
        Vector<B, COUNT> b[HELD] = {};
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (places.is_inside(i, box.last_places)) {
                a[i] = load_item<COUNT>(p.a + (box.offsets[FIRST] + places.offsets[FIRST][i]), p.a_runs_along);
                b[i] = load_item<COUNT>(p.b + (box.offsets[SECOND] + places.offsets[SECOND][i]), p.b_runs_along);
            }
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (places.is_inside(i, box.last_places)) {
                Out* const out = p.out + (box.offsets[RESULT] + places.offsets[RESULT][i]);
                Vector<Out, COUNT> result;
#pragma unroll
                for (int n = 0; n < COUNT; n++) {
                    const Sum first = conjugated(convert<Sum>(a[i].at[n]), p.conjugate_a);
                    const Sum product = apply<MUL>(first, conjugated(convert<Sum>(b[i].at[n]), p.conjugate_b));
                    result.at[n] = p.block.scalars.finish(COUNT == 1 ? (Scaling)p.scaling : UNSCALED, product, out[n]);
                }
                *reinterpret_cast<Vector<Out, COUNT>*>(out) = result;
            }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) multiply(const __grid_constant__ Arguments p) {
    if (WIDTH > 1 && p.is_in_vectors) multiply_boxes<4, WIDTH>(p);
    else multiply_boxes<ITEMS, 1>(p);
}
