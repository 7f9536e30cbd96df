// Any product of two tensors that sums nothing. A box is small enough for the first-level cache to serve its reads,
// in whatever order they come.
// Needs: Sum, A, B, Out, ITEMS.
struct Arguments {
    ScalarBlock<Sum> block;
    const A* a; const B* b; Out* out;
    int scaling, conjugate_a, conjugate_b;
    Walk walk;
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) multiply(const __grid_constant__ Arguments p) {
    const Places<ITEMS> places(p.walk, false);
    await_predecessor<false>();
    for (unsigned number = blockIdx.x; number < p.walk.boxes; number += gridDim.x) {
        const Box box(p.walk, number);
        A a[ITEMS] = {};
        B b[ITEMS] = {};
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (places.is_inside(i, box.last_places)) {
                a[i] = p.a[box.offsets[FIRST] + places.offsets[FIRST][i]];
                b[i] = p.b[box.offsets[SECOND] + places.offsets[SECOND][i]];
            }
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (places.is_inside(i, box.last_places)) {
                const Sum first = conjugated(convert<Sum>(a[i]), p.conjugate_a);
                const Sum product = apply<MUL>(first, conjugated(convert<Sum>(b[i]), p.conjugate_b));
                Out& out = p.out[box.offsets[RESULT] + places.offsets[RESULT][i]];
                out = p.block.scalars.finish((Scaling)p.scaling, product, out);
            }
    }
}
