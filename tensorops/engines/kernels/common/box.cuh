// Moving a box of a tensor between device memory and shared memory.
//
// A mover M shares the box among LANES threads, each moving VECTOR neighbours in each of PASSES passes:
//   near_lane, near_pass   give a vector's offset in the tensor, from the box's origin
//   far                    gives its offset on the other side of the copy, which is usually shared memory
//   in_box, in_tensor      tell whether it exists, since lanes may outnumber the box and the box overhang the tensor
// box_printing.py prints what this file needs: Sum, Index, Box, TENSORS, SCALING, REDUCE, COMBINE, nothing().
struct Arguments { ScalarBlock<Sum> block; void* tensors[TENSORS]; };

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector { T at[N]; };

// Narrow vectors are moved as whole words, since the compiler moves a struct of 8- or 16-bit members piece by piece.
template <int BYTES> struct Words { using Type = Vector<unsigned, BYTES / 4>; };
template <> struct Words<2> { using Type = unsigned short; };
template <> struct Words<1> { using Type = unsigned char; };

template <class To, class From> INLINE To reinterpreted(const From& from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <int N, class T> INLINE Vector<T, N> read_vector(const T* from) {
    if constexpr (sizeof(T) >= 4) return *reinterpret_cast<const Vector<T, N>*>(from);
    else return reinterpreted<Vector<T, N>>(*reinterpret_cast<const typename Words<N * sizeof(T)>::Type*>(from));
}

template <int N, class T> INLINE void write_vector(T* to, const Vector<T, N>& values) {
    using Whole = typename Words<N * sizeof(T)>::Type;
    if constexpr (sizeof(T) >= 4) *reinterpret_cast<Vector<T, N>*>(to) = values;
    else *reinterpret_cast<Whole*>(to) = reinterpreted<Whole>(values);
}

template <class M> INLINE typename M::T* lane_start(const Arguments& arguments, const Box& box) {
    return tensor_at<typename M::T>(arguments.tensors[M::TENSOR]) + box.origin[M::TENSOR] + M::near_lane(threadIdx.x);
}

// Starts the copy of a box to shared memory. If M::FILLS, the overhang gets values that leave a sum unchanged.
template <class M> INLINE void fetch_box(const Arguments& arguments, const Box& box, typename M::T* shared) {
    using T = typename M::T;
    constexpr int BYTES = M::VECTOR * sizeof(T), GROUP = M::PASSES < 16 ? M::PASSES : 16;
    const unsigned lane = threadIdx.x;
    if (lane >= M::LANES) return;
    const T* const from = lane_start<M>(arguments, box);
    // The second input is filled with COMBINE's identity. Combining two nothing()s, such as infinity times infinity
    // or twice the least integer, could give a term that changes the result.
    const Sum overhang = M::IS_SECOND && REDUCE != ADD ? convert<Sum>(int(COMBINE == MUL || COMBINE == SATURATED_MUL)) : nothing();
    Vector<T, M::VECTOR> filler;
#pragma unroll
    for (int j = 0; j < M::VECTOR; j++) filler.at[j] = convert<T>(overhang);
    if constexpr (BYTES >= 4) {
#pragma unroll(M::PASSES <= 64 ? 64 : 16)
        for (unsigned pass = 0; pass < M::PASSES; pass++) {
            const bool in_box = M::in_box(lane, pass), in_tensor = M::in_tensor(lane, pass, box);
            const T* const source = from + M::near_pass(pass);
            copy_async<BYTES, M::THROUGH_L1, M::AHEAD>(shared, M::far(lane, pass, 0), source, in_box & in_tensor);
            if (M::FILLS && in_box && !in_tensor) write_vector(shared + M::far(lane, pass, 0), filler);
        }
    } else {
        // An asynchronous copy needs 4 bytes. Narrower vectors pass through registers, in groups whose loads overlap.
#pragma unroll(M::PASSES <= 64 ? 4 : 1)
        for (unsigned first = 0; first < M::PASSES; first += GROUP) {
            Vector<T, M::VECTOR> held[GROUP];
            const auto in_box = [&](unsigned i) { return first + i < M::PASSES && M::in_box(lane, first + i); };
#pragma unroll
            for (unsigned i = 0; i < GROUP; i++) {
                const bool wanted = in_box(i) && M::in_tensor(lane, first + i, box);
                const T* const source = from + M::near_pass(first + i);
                if constexpr (BYTES == 2 && M::AHEAD) {
                    const auto bits = load_2_bytes_ahead(source, wanted, reinterpreted<unsigned short>(filler));
                    held[i] = reinterpreted<decltype(filler)>(bits);
                } else {
                    held[i] = wanted ? read_vector<M::VECTOR>(source) : filler;
                }
            }
#pragma unroll
            for (unsigned i = 0; i < GROUP; i++)
                if (in_box(i)) write_vector(shared + M::far(lane, first + i, 0), held[i]);
        }
    }
}

// Writes a box of the result. `values(pass)` gives this thread's vector; GROUP of them are read before any is written.
template <class M, int GROUP, class Values>
INLINE void store_box(const Arguments& arguments, const Box& box, Values values) {
    using Out = typename M::T;
    const unsigned lane = threadIdx.x;
    if (lane >= M::LANES) return;
    Out* const to = lane_start<M>(arguments, box);
    Scaling scaling = SCALING;
    const Scalars<Sum> scalars = arguments.block.scalars.resolved(scaling);
    const auto exists = [&](unsigned pass) {
        return pass < M::PASSES && M::in_box(lane, pass) && M::in_tensor(lane, pass, box);
    };
#pragma unroll(M::PASSES <= 32 ? 32 : GROUP > 4 ? 1 : 4)
    for (unsigned first = 0; first < M::PASSES; first += GROUP) {
        decltype(values(0)) held[GROUP] = {};
#pragma unroll
        for (unsigned i = 0; i < GROUP; i++)
            if (exists(first + i)) held[i] = values(first + i);
#pragma unroll
        for (unsigned i = 0; i < GROUP; i++) {
            if (!exists(first + i)) continue;
            Out* const place = to + M::near_pass(first + i);
            Vector<Out, M::VECTOR> result;
            if (scaling == ALPHA_AND_BETA) result = read_vector<M::VECTOR>(place);
#pragma unroll
            for (int j = 0; j < M::VECTOR; j++) {
                if constexpr (M::KEEPS_BITS) result.at[j] = convert<Out>(held[i].at[j]);
                else result.at[j] = scalars.finish(scaling, M::prepared(convert<Sum>(held[i].at[j])), result.at[j]);
            }
            if constexpr (sizeof result == 16) store_16_bytes(place, reinterpreted<Vector<unsigned, 4>>(result).at);
            else write_vector(place, result);
        }
    }
}
