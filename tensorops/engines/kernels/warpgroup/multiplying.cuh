// The three ways to multiply a tile. A complex product is a real one with twice the terms and twice the columns.

// Lane 4g + t holds, of each 16 x 8 block, columns 2t and 2t + 1 of rows g and g + 8.
using Sums = Real[ROW_BLOCKS][COLUMNS / 8][4];
using FirstSums = Real[ROW_BLOCKS][FIRST_COLUMNS / 8][4];  // the same, unless a second product follows

// Hardware barriers, two of each: for the multiplying warpgroups' turns, for their strips, and for their votes to mend.
constexpr unsigned TURN_BARRIER = 1, STORE_BARRIER = 3, VOTE_BARRIER = 5;

// The slots, and whose turn it is with each.
struct Ring {
    unsigned char* memory;
    unsigned slot = 0, parity = 0;

    INLINE unsigned char* left() const { return memory + slot * SLOT_BYTES; }
    INLINE unsigned char* right() const { return left() + RIGHT_OFFSET; }
    INLINE Gate& full(unsigned which) const { return reinterpret_cast<Gate*>(memory + GATES_OFFSET)[which]; }
    INLINE Gate& empty(unsigned which) const { return full(SLOTS + which); }
    INLINE void advance() { if (++slot == SLOTS) slot = 0, parity ^= 1; }

    INLINE void await_operands() const {
        full(slot).await(parity);
        if constexpr (METHOD == AS_HALVES && ANY<COPIED>) publish_shared();
    }
    // Threads that have read the slot themselves each arrive, so that a race checker can follow the order.
    INLINE void release(unsigned which) const {
        if constexpr (METHOD == AS_HALVES) meet_warp();
        if (METHOD != AS_HALVES || threadIdx.x % 32 == 0) empty(which).arrive();
    }
};

// The lane's first or second row, within a block of 64 rows.
INLINE unsigned lane_row(unsigned half) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
INLINE unsigned lane_quarter() { return threadIdx.x % 4; }

// Names 16 terms of the lines from `own` on: the eight from `term` on, and the eight that lie `apart` bytes further.
// Where terms lie side by side, only a tile with no swizzle lets those be any but the next eight.
template <class Side> INLINE unsigned long long descriptor(const unsigned char* slot, unsigned own, unsigned term, unsigned apart = Side::OCTET_BYTES) {
    constexpr unsigned WIDTH = Side::SWIZZLE;
    constexpr unsigned long long swizzle = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : WIDTH == 32 ? 3 : 0;
    const unsigned long long to_next_columns = Side::TERMS_FIRST ? apart : DEPTH * WIDTH, to_next_lines = Side::TERMS_FIRST ? 8 * WIDTH : apart;
    const unsigned start = (shared_address(slot) & 0x3ffff) / 16 + (own * DEPTH * 2 + term / 8 * Side::OCTET_BYTES) / 16;
    return (start + (unsigned)(to_next_columns / 16 << 16)) | to_next_lines / 16 << 32 | swizzle << 62;
}

template <class T, unsigned COUNT> INLINE void pin(T (&values)[COUNT]) { EACH(i, COUNT) pin(values[i]); }

template <class Totals> INLINE void multiply_halves(Totals& sums, Ring& ring, unsigned group, unsigned steps) {
    unsigned previous = 0;
    _Pragma("unroll 1") for (unsigned step = 0; step < steps; step++, ring.advance()) {
        ring.await_operands();
        begin_products();
        EACH(k, DEPTH / 16) EACH(r, ROW_BLOCKS)
            start_product<!Left::TERMS_FIRST, !Right::TERMS_FIRST>(
                sums[r], descriptor<Left>(ring.left(), (group * ROW_BLOCKS + r) * 64, 16 * k), descriptor<Right>(ring.right(), 0, 16 * k), step || k);
        commit_products();
        await_products<1>();
        if (step) ring.release(previous);
        previous = ring.slot;
    }
    await_products<0>();
    pin(sums);
    ring.release(previous);
}

// A copied operand is still to be conjugated.
template <class Side> constexpr bool AWAITS_CONJUGATION = Side::LOADER == COPIED && Side::First::CONJUGATED;

// Splits two neighbouring real terms of the left operand.
INLINE void read_pieces(const unsigned char* first, unsigned (&pieces)[PIECES]) {
    Vector<float, 2> pair;
    if constexpr (Left::TERMS_FIRST || PARTS == 2) pair = *reinterpret_cast<const Vector<float, 2>*>(first);
    else pair = {{*reinterpret_cast<const float*>(first), reinterpret_cast<const float*>(first)[Left::PITCH]}};
    split(pair.at[0] * PIECE_SCALE, pair.at[1] * (AWAITS_CONJUGATION<Left> ? -PIECE_SCALE : PIECE_SCALE), pieces);
}

// Half of what one instruction adds: a piece of each operand, for an octet, which is eight terms.
struct Octet { unsigned left_piece, right_piece, number; };

// The halves of the instruction for pieces p and q, and the k-th 16 terms. An instruction adds all its terms at once, in
// no order. So if it takes pieces p by q together with q by p, the operands can change places and no bit changes.
INLINE Octet half_of(unsigned p, unsigned q, unsigned k, unsigned half) {
    if (!IS_SYMMETRIC || p == q) return {p, q, 2 * k + half};
    const unsigned large = least(p, q), small = p + q - large, number = 2 * k + (p > q);
    return half ? Octet{large, small, number} : Octet{small, large, number};
}

// The matrix units cut their sums short and do not round them. So they add only one step's terms, smallest first.
template <class Totals> INLINE void multiply_pieces(Totals& sums, Ring& ring, unsigned group, unsigned steps) {
    float part[ROW_BLOCKS][COLUMNS / 8][4] = {};
    // A lane reads terms 2t and 2t + 1 of each octet. Pinned, this place and constants make all its addresses.
    unsigned lane_place = place<Left>(group * ROW_BLOCKS * 64 + lane_row(0), 2 * lane_quarter() / PARTS);
    pin(lane_place);
    _Pragma("unroll 1") for (unsigned step = 0; step < steps; step++, ring.advance()) {
        ring.await_operands();
        unsigned left[ROW_BLOCKS][DEPTH / 8][2][PIECES];
        EACH(r, ROW_BLOCKS) EACH(octet, DEPTH / 8) EACH(h, 2)
            read_pieces(ring.left() + lane_place + place<Left>(64 * r + 8 * h, 8 * octet / PARTS), left[r][octet][h]);
        pin(left), pin(part);
        // Two warpgroups take turns, so that one splits and adds while the other's products run.
        if constexpr (GROUPS == 2) meet(TURN_BARRIER + group, 256);
        begin_products();
        EACH(turn, PIECES) EACH(p, PIECES - turn) EACH(k, DEPTH / 16) EACH(r, ROW_BLOCKS) {
            const Octet a = half_of(p, PIECES - 1 - turn - p, k, 0), b = half_of(p, PIECES - 1 - turn - p, k, 1);
            const unsigned held[4] = {left[r][a.number][0][a.left_piece], left[r][a.number][1][a.left_piece],
                                      left[r][b.number][0][b.left_piece], left[r][b.number][1][b.left_piece]};
            const unsigned apart = (b.right_piece - a.right_piece) * Right::PIECE_BYTES + (b.number - a.number) * Right::OCTET_BYTES;
            start_product<!Right::TERMS_FIRST>(
                part[r], held, descriptor<Right>(ring.right() + a.right_piece * Right::PIECE_BYTES, 0, 8 * a.number, apart), turn || p || k);
        }
        commit_products();
        if constexpr (GROUPS == 2) pass(TURN_BARRIER + 1 - group, 256);
        await_products<0>();
        pin(part);
        ring.release(ring.slot);
        EACH(r, ROW_BLOCKS) EACH(j, COLUMNS / 8) EACH(i, 4) sums[r][j][i] += part[r][j][i];
    }
    EACH(r, ROW_BLOCKS) EACH(j, COLUMNS / 8) EACH(i, 4) sums[r][j][i] *= 1 / (PIECE_SCALE * PIECE_SCALE);
}

// Flipping a bit leaves the arithmetic units to the products.
INLINE double negated_if(double x, bool negates) {
    const unsigned long long bits = reinterpret_cast<const unsigned long long&>(x) ^ (unsigned long long)negates << 63;
    return reinterpret_cast<const double&>(bits);
}

// Real terms 2t and 2t + 1 of the eight from `term` on. The units take terms in any order that both operands agree on.
template <class Side> INLINE Vector<double, 2> read_doubles(const unsigned char* slot, unsigned own, unsigned term) {
    const double* first = reinterpret_cast<const double*>(slot + place<Side>(own, (term + 2 * lane_quarter()) / PARTS));
    if constexpr (Side::TERMS_FIRST || PARTS == 2) return *reinterpret_cast<const Vector<double, 2>*>(first);
    else return {{first[0], first[Side::PITCH]}};
}

// Adds the eight real terms from `term` on.
template <class Side, class Total, unsigned BLOCKS>
INLINE void add_doubles(Total (&sums)[ROW_BLOCKS][BLOCKS][4], const double (&left)[ROW_BLOCKS][2][2], const unsigned char* slot, unsigned term) {
    const unsigned column = threadIdx.x % 32 / 4;
    EACH(j, BLOCKS) {
        const auto pair = read_doubles<Side>(slot, (8 * j + column) / PARTS, term);
        // As a real matrix, x + iy has the columns (x, -y) and (y, x).
        const bool is_second = column % PARTS;
        const double x = pair.at[0], y = negated_if(pair.at[1], PARTS == 2 && is_second == AWAITS_CONJUGATION<Side>);
        const double right[2] = {is_second ? y : x, is_second ? x : y};
        EACH(r, ROW_BLOCKS) multiply_tile(sums[r][j], left[r], right);
    }
}
// The last reads may still be queued, and the copy engine would not wait for them.
INLINE void release_doubles(const Ring& ring) {
    if constexpr (ANY_IN_BULK) publish_shared();
    ring.release(ring.slot);
}

template <class Totals> INLINE void multiply_doubles(Totals& sums, Ring& ring, unsigned group, unsigned steps) {
    _Pragma("unroll 1") for (unsigned step = 0; step < steps; step++, ring.advance()) {
        ring.await_operands();
        EACH(k, DEPTH / 8) {
            double left[ROW_BLOCKS][2][2];
            EACH(r, ROW_BLOCKS) EACH(h, 2) {
                const auto pair = read_doubles<Left>(ring.left(), (group * ROW_BLOCKS + r) * 64 + lane_row(h), 8 * k);
                left[r][h][0] = pair.at[0], left[r][h][1] = negated_if(pair.at[1], AWAITS_CONJUGATION<Left>);
            }
            add_doubles<Right>(sums, left, ring.right(), 8 * k);
        }
        release_doubles(ring);
    }
}
