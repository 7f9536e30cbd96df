// A permutation, in which each block copies one box.
// Permutation.specs prints what this file needs: In and Out (movers), locate, THREADS, IS_DIRECT.
extern "C" __global__ void __launch_bounds__(THREADS) permute(const __grid_constant__ Arguments arguments) {
    using T = In::T;
    const Box box = locate(blockIdx.x, 0);
    const unsigned lane = threadIdx.x;
    admit_successor();
    await_predecessor();
    if constexpr (IS_DIRECT) {
        // Both tensors have the same fastest mode, so the output's far side is the input itself.
        const T* const from = tensor_at<const T>(arguments.tensors[0]) + box.origin[0];
        store_box<Out, (Out::PASSES < 8 ? Out::PASSES : 8)>(arguments, box, [&](unsigned pass) {
            return read_vector<Out::VECTOR>(from + Out::far(lane, pass, 0));
        });
    } else {
        T* const shared = reinterpret_cast<T*>(shared_memory);
        fetch_box<In>(arguments, box, shared);
        commit_copies();
        await_copies<0>();
        __syncthreads();
        store_box<Out, 1>(arguments, box, [&](unsigned pass) {
            Vector<T, Out::VECTOR> values;
#pragma unroll
            for (int j = 0; j < Out::VECTOR; j++) values.at[j] = shared[Out::far(lane, pass, j)];
            return values;
        });
    }
}
