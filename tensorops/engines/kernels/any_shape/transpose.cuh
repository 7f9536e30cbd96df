// Any permutation of items of 1 to 16 bytes. A block reads a box in the source's order, and writes it in the result's.
struct alignas(16) Wide { unsigned long long low, high; };

struct Arguments {
    unsigned char unused_scalars[48];
    const void* from; void* to;
    unsigned long long flip_low, flip_high;  // the sign bits that conjugate an item
    unsigned item_bytes;
    Walk walk;
};

template <class T> INLINE T flipped(T item, const Arguments& p) {
    if constexpr (sizeof(T) == 16) return {item.low ^ p.flip_low, item.high ^ p.flip_high};
    else if constexpr (sizeof(T) == 8) return item ^ p.flip_low;
    else return item;
}

// One item in 32 is left empty, so that a column does not fall into one bank.
INLINE unsigned skewed(unsigned place) { return place + (place >> 5); }

template <class T, int ITEMS> INLINE void move_boxes(const Arguments& p) {
    const Places<ITEMS> source(p.walk, true);
    Places<ITEMS> target(p.walk, false);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned place = target.tags[i] >> PLACE_SHIFT;
        target.tags[i] += (skewed(place) - place) << PLACE_SHIFT;
    }
    T* const staged = reinterpret_cast<T*>(shared_memory);
    T items[ITEMS] = {};
    const auto load = [&](const Box& box) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (source.is_inside(i, box.last_places))
                items[i] = static_cast<const T*>(p.from)[box.offsets[FIRST] + source.offsets[FIRST][i]];
    };
    Box box(p.walk, blockIdx.x);
    await_predecessor();
    load(box);
    for (unsigned next = blockIdx.x + gridDim.x;; next += gridDim.x) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) staged[skewed(threadIdx.x + i * THREADS)] = items[i];
        __syncthreads();
        // The next box is on its way while this one is written.
        const Box written = box;
        if (next < p.walk.boxes) load(box = Box(p.walk, next));
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (target.is_inside(i, written.last_places))
                static_cast<T*>(p.to)[written.offsets[RESULT] + target.offsets[RESULT][i]] =
                    flipped(staged[target.tags[i] >> PLACE_SHIFT], p);
        if (next >= p.walk.boxes) return;
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) transpose(const __grid_constant__ Arguments p) {
    switch (p.item_bytes) {
        case 1: return move_boxes<unsigned char, 8>(p);
        case 2: return move_boxes<unsigned short, 8>(p);
        case 4: return move_boxes<unsigned, 8>(p);
        case 8: return move_boxes<unsigned long long, 8>(p);
        default: return move_boxes<Wide, 4>(p);
    }
}
