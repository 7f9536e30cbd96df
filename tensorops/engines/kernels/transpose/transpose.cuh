// Any permutation of items of 1 to 16 bytes. The shape arrives at run time, so one compilation serves them all.
// A block reads a box in the source's order and writes it in the target's. Each thread works out its places in a box
// once, and keeps them for all the boxes that its block takes.
constexpr int THREADS = 256, MAX_DIGITS = 32;

// One digit of an index. It moves the source and the target by so many items, and adds `tag` to a packed word.
struct Digit { unsigned extent, magic, shift; int from, to; unsigned tag; };

// The packed word holds an item's place along the two modes that may overhang the tensor, each below a spare bit,
// and then its place in shared memory. Subtracting it from the last valid places sets a spare bit if it overhangs.
constexpr unsigned SPARE_BITS = 1u << 11 | 1u << 19, OUTSIDE_THE_BOX = 127u << 12, PLACE_SHIFT = 20;

struct alignas(16) Wide { unsigned long long low, high; };

struct Arguments {
    unsigned char unused_scalars[48];
    const void* from; void* to;
    unsigned long long flip_low, flip_high;  // the sign bits that conjugate an item
    unsigned item_bytes, volume, boxes, last_places, box_digits, grid_digits;
    Digit digits[3 * MAX_DIGITS];  // a box's in the source's order, a box's in the target's, and the grid's
};

INLINE unsigned next_digit(unsigned& index, const Digit& digit) {
    const unsigned whole = index;
    index = (__umulhi(whole, digit.magic) + whole) >> digit.shift;
    return whole - index * digit.extent;
}

template <class T> INLINE T flipped(T item, const Arguments& p) {
    if constexpr (sizeof(T) == 16) return {item.low ^ p.flip_low, item.high ^ p.flip_high};
    else if constexpr (sizeof(T) == 8) return item ^ p.flip_low;
    else return item;
}

// One item in 32 is left empty, so that a column does not fall into one bank.
INLINE unsigned skewed(unsigned place) { return place + (place >> 5); }

template <int ITEMS> struct Places {
    int offsets[ITEMS];
    unsigned tags[ITEMS];

    INLINE Places(const Arguments& p, bool of_target) {
        unsigned rest[ITEMS];
#pragma unroll
        for (int i = 0; i < ITEMS; i++) rest[i] = threadIdx.x + i * THREADS, offsets[i] = tags[i] = 0;
#pragma unroll 1
        for (unsigned n = 0; n < p.box_digits; n++) {
            const Digit& digit = p.digits[n + of_target * p.box_digits];
#pragma unroll
            for (int i = 0; i < ITEMS; i++) {
                const unsigned value = next_digit(rest[i], digit);
                offsets[i] += (int)value * (of_target ? digit.to : digit.from);
                tags[i] += value * digit.tag;
            }
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const unsigned place = tags[i] >> PLACE_SHIFT;
            tags[i] += (skewed(place) - place) << PLACE_SHIFT;
            if (threadIdx.x + i * THREADS >= p.volume) tags[i] = OUTSIDE_THE_BOX;
        }
    }

    INLINE bool is_inside(int i, unsigned last_places) const { return !((last_places - tags[i]) & SPARE_BITS); }
};

struct Box {
    int from = 0, to = 0;
    unsigned last_places;

    INLINE Box(const Arguments& p, unsigned number) : last_places(p.last_places) {
#pragma unroll 1
        for (unsigned n = 0; n < p.grid_digits; n++) {
            const Digit& digit = p.digits[2 * p.box_digits + n];
            const unsigned value = next_digit(number, digit);
            from += (int)value * digit.from;
            to += (int)value * digit.to;
            if (value + 1 == digit.extent) last_places -= digit.tag;
        }
    }
};

template <class T, int ITEMS> INLINE void move_boxes(const Arguments& p) {
    const Places<ITEMS> source(p, false), target(p, true);
    T* const staged = reinterpret_cast<T*>(shared_memory);
    T items[ITEMS] = {};
    const auto load = [&](const Box& box) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (source.is_inside(i, box.last_places)) items[i] = static_cast<const T*>(p.from)[box.from + source.offsets[i]];
    };
    Box box(p, blockIdx.x);
    await_predecessor<false>();
    load(box);
    for (unsigned next = blockIdx.x + gridDim.x;; next += gridDim.x) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) staged[skewed(threadIdx.x + i * THREADS)] = items[i];
        __syncthreads();
        // The next box is on its way while this one is written.
        const Box written = box;
        if (next < p.boxes) load(box = Box(p, next));
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (target.is_inside(i, written.last_places))
                static_cast<T*>(p.to)[written.to + target.offsets[i]] = flipped(staged[target.tags[i] >> PLACE_SHIFT], p);
        if (next >= p.boxes) return;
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
