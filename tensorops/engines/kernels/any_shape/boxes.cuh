// A tensor walked in boxes whose shape arrives at run time. Each thread works out its places in a box once, and keeps
// them for all the boxes that its block takes.
constexpr int THREADS = 256, MAX_DIGITS = 56;
enum Tensor { FIRST, SECOND, RESULT };

// One digit of an index. It moves each tensor by its stride, and adds `tag` to a packed word.
struct Digit { unsigned extent, magic, shift; int strides[3]; unsigned tag; };

struct Walk {
    unsigned volume, boxes, last_places, box_digits, grid_digits;
    Digit digits[MAX_DIGITS];  // the grid's; a box's in the result's order; and perhaps a box's in the source's order
};

// The packed word holds an item's place along the two modes that may overhang the tensor, each below a spare bit,
// and then its place in the source's order. Subtracting it from the last valid places sets a spare bit if it overhangs.
constexpr unsigned SPARE_BITS = 1u << 11 | 1u << 19, OUTSIDE_THE_BOX = 127u << 12, PLACE_SHIFT = 20;

INLINE unsigned next_digit(unsigned& index, const Digit& digit) {
    const unsigned whole = index;
    index = (__umulhi(whole, digit.magic) + whole) >> digit.shift;
    return whole - index * digit.extent;
}

// The compiler drops the offsets that a kernel does not use.
template <int ITEMS> struct Places {
    int offsets[3][ITEMS] = {};
    unsigned tags[ITEMS] = {};

    INLINE Places(const Walk& walk, bool in_source_order) {
        unsigned rest[ITEMS];
#pragma unroll
        for (int i = 0; i < ITEMS; i++) rest[i] = threadIdx.x + i * THREADS;
#pragma unroll 1
        for (unsigned n = 0; n < walk.box_digits; n++) {
            const Digit& digit = walk.digits[walk.grid_digits + in_source_order * walk.box_digits + n];
#pragma unroll
            for (int i = 0; i < ITEMS; i++) {
                const unsigned value = next_digit(rest[i], digit);
#pragma unroll
                for (int t = 0; t < 3; t++) offsets[t][i] += (int)value * digit.strides[t];
                tags[i] += value * digit.tag;
            }
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (threadIdx.x + i * THREADS >= walk.volume) tags[i] = OUTSIDE_THE_BOX;
    }

    INLINE bool is_inside(int i, unsigned last_places) const { return !((last_places - tags[i]) & SPARE_BITS); }
};

struct Box {
    int offsets[3] = {};
    unsigned last_places;

    INLINE Box(const Walk& walk, unsigned number) : last_places(walk.last_places) {
#pragma unroll 1
        for (unsigned n = 0; n < walk.grid_digits; n++) {
            const Digit& digit = walk.digits[n];
            const unsigned value = next_digit(number, digit);
#pragma unroll
            for (int t = 0; t < 3; t++) offsets[t] += (int)value * digit.strides[t];
            if (value + 1 == digit.extent) last_places -= digit.tag;
        }
    }
};
