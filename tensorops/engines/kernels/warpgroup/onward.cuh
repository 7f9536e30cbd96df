// A second product, whose left operand is the first one's sums. They never leave their registers, because the matrix
// units take a left operand in the arrangement in which they give sums.

// The first sums, as the matrix units take them. Those past the last column are made zero, since an infinity in the
// left operand has left NaN there.
template <class Total> struct Middle {
    static constexpr unsigned BLOCKS = FIRST_COLUMNS / 8;
    double doubles[BLOCKS][ROW_BLOCKS][2][2];
    unsigned halves[(BLOCKS + 1) / 2][ROW_BLOCKS][4];

    INLINE explicit Middle(const Total (&sums)[ROW_BLOCKS][BLOCKS][4]) {
        EACH(j, BLOCKS) EACH(r, ROW_BLOCKS) EACH(h, 2) {
            Total pair[2];
            EACH(i, 2) pair[i] = 8 * j + 2 * lane_quarter() + i < Right::ALL_OWN * PARTS ? sums[r][j][2 * h + i] : 0;
            if constexpr (METHOD == AS_DOUBLES) doubles[j][r][h][0] = pair[0], doubles[j][r][h][1] = pair[1];
            else halves[j / 2][r][j % 2 * 2 + h] = rounded_pair(pair[0], pair[1], Factor{});
        }
    }
};

// Registers cannot be indexed at run time, so these loops are unrolled whole.
template <class Total, class Totals> INLINE void multiply_onward(Totals& sums, Middle<Total>& middle, Ring& ring) {
    if constexpr (METHOD == AS_DOUBLES) {
        EACH(step, Onward::STEPS) {
            ring.await_operands();
            EACH(k, DEPTH / 8) if (const unsigned block = step * (DEPTH / 8) + k; block < FIRST_COLUMNS / 8)
                add_doubles<Onward>(sums, middle.doubles[block], ring.right(), 8 * k);
            release_doubles(ring);
            ring.advance();
        }
    } else {
        unsigned previous = 0;
        pin(middle.halves), pin(sums);
        EACH(step, Onward::STEPS) {
            ring.await_operands();
            begin_products();
            EACH(k, DEPTH / 16) EACH(r, ROW_BLOCKS) if (const unsigned block = step * (DEPTH / 16) + k; block < FIRST_COLUMNS / 16)
                start_product<!Onward::TERMS_FIRST>(sums[r], middle.halves[block][r], descriptor<Onward>(ring.right(), 0, 16 * k), step || k);
            commit_products();
            await_products<1>();
            if (step) ring.release(previous);
            previous = ring.slot;
            ring.advance();
        }
        await_products<0>();
        pin(middle.halves), pin(sums);
        ring.release(previous);
    }
}

// All the result's columns, for the rows of one tile.
template <class Total, unsigned BLOCKS>
INLINE void store_onward(const Total (&first)[ROW_BLOCKS][BLOCKS][4], Ring& ring, Staged* strip, const Arguments& arguments, Corner corner, unsigned group) {
    Middle<Total> middle(first);
    _Pragma("unroll 1") for (; corner.term < Onward::ALL_OWN; corner.term += Onward::OWN) {
        Total sums[ROW_BLOCKS][COLUMNS / 8][4] = {};
        multiply_onward(sums, middle, ring);
        store(sums, strip, arguments, corner, group);
    }
}
