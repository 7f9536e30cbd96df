// The arithmetic of one step on boxes in shared memory. A stage S reads values A and B and writes value C.
// Its work is cut into ITEMS items. A thread does one item at a time, and holds that item's sums in registers.
template <class V> INLINE typename V::T* place(int slot) {
    return reinterpret_cast<typename V::T*>(shared_memory + V::OFFSET_BYTES + slot * V::SLOT_BYTES);
}

// Sums on the ordinary arithmetic units. The loops load naively, since the compiler drops repeated loads and
// joins neighbouring ones.
template <class S> struct LaneSums {
    Sum sums[S::SUMS];

    INLINE LaneSums() {
#pragma unroll
        for (int r = 0; r < S::SUMS; r++) sums[r] = nothing();
    }

    INLINE void add(unsigned item, int slot) {
        const auto* const item_a = place<typename S::A>(slot) + S::a_item(item);
        const auto* const item_b = place<typename S::B>(slot) + S::b_item(item);
#pragma unroll(S::UNROLL)
        for (unsigned outer = 0; outer < S::OUTER_TERMS; outer++) {
            const auto* const a = item_a + S::a_outer(outer);
            const auto* const b = item_b + S::b_outer(outer);
#pragma unroll
            for (unsigned inner = 0; inner < S::INNER_TERMS; inner++) {
#pragma unroll
                for (unsigned r = 0; r < S::SUMS; r++) {
                    const Sum x = conjugated(convert<Sum>(a[S::a_inner(inner) + S::a_sum(r)]), S::A::CONJUGATED);
                    const Sum y = conjugated(convert<Sum>(b[S::b_inner(inner) + S::b_sum(r)]), S::B::CONJUGATED);
                    if constexpr (S::INPUTS == 1) sums[r] = apply<REDUCE>(sums[r], x);
                    else accumulate<REDUCE, COMBINE>(sums[r], x, y);
                }
            }
        }
    }

    INLINE void absorb(LaneSums& other) {
#pragma unroll
        for (int r = 0; r < S::SUMS; r++) sums[r] = apply<REDUCE>(sums[r], other.sums[r]);
        other = LaneSums();
    }

    INLINE void write(unsigned item) const {
        auto* const c = place<typename S::C>(0) + S::c_item(item);
#pragma unroll
        for (unsigned r = 0; r < S::SUMS; r++) c[S::c_sum(r)] = convert<typename S::C::T>(sums[r]);
    }
};

// Sums on the matrix units. A warp holds ROW_TILES x COLUMN_TILES tiles of 16 x 8 sums. Rows and columns past
// the end repeat the last one and are not written. Terms past the end are zero.
template <class S> struct MatrixSums {
    using Factor = typename S::Factor;
    using Total = typename S::Total;
    static constexpr int PLANES = is_complex<Sum> ? 2 : 1, WIDTH = S::LANE_TERMS;
    Total sums[S::ROW_TILES][S::COLUMN_TILES][PLANES][4] = {};

    template <class V> static INLINE Factor factor(const typename V::T* at, bool exists, int plane, bool negate) {
        if (!exists) return Factor{};
        if constexpr (PLANES == 1) {
            return convert<Factor>(*at);
        } else {
            const auto x = conjugated(convert<Sum>(*at), V::CONJUGATED);
            return convert<Factor>(negated(plane ? x.im : x.re, negate));
        }
    }

    static INLINE unsigned at_most(unsigned index, unsigned count, unsigned multiple) {
        return count % multiple == 0 || index < count ? index : count - 1;
    }

    INLINE void add(unsigned item, int slot) {
        using A = typename S::A;
        using B = typename S::B;
        const unsigned warp = item / 32, group = item % 32 / 4, quarter = item % 4;
        const auto* const a = place<A>(slot) + S::a_warp(warp);
        const auto* const b = place<B>(slot) + S::b_warp(warp);
#pragma unroll(S::UNROLL)
        for (unsigned step = 0; step < S::STEPS; step++) {
            // A complex y has a third plane, its negated imaginary part, since the matrix units cannot subtract.
            Factor x[S::ROW_TILES][PLANES][2][WIDTH], y[S::COLUMN_TILES][2 * PLANES - 1][WIDTH];
#pragma unroll
            for (unsigned w = 0; w < WIDTH; w++) {
                const unsigned k = ((step * S::PARTS + S::part(warp)) * 4 + quarter) * WIDTH + w;
                const bool exists = S::TERMS % (S::PARTS * 4 * WIDTH) == 0 || k < S::TERMS;
#pragma unroll
                for (unsigned i = 0; i < 2 * S::ROW_TILES; i++) {
                    const unsigned row = at_most(S::first_row(warp) + 8 * i + group, S::ROWS, 16 * S::ROW_TILES);
#pragma unroll
                    for (int p = 0; p < PLANES; p++)
                        x[i / 2][p][i % 2][w] = factor<A>(a + S::a_row(row) + S::a_term(k), exists, p, false);
                }
#pragma unroll
                for (unsigned j = 0; j < S::COLUMN_TILES; j++) {
                    const unsigned column = at_most(S::first_column(warp) + 8 * j + group, S::COLUMNS, 8 * S::COLUMN_TILES);
#pragma unroll
                    for (int p = 0; p < 2 * PLANES - 1; p++)
                        y[j][p][w] = factor<B>(b + S::b_column(column) + S::b_term(k), exists, p, p == 2);
                }
            }
#pragma unroll
            for (int i = 0; i < S::ROW_TILES; i++) {
#pragma unroll
                for (int j = 0; j < S::COLUMN_TILES; j++) {
                    multiply_tile(sums[i][j][0], x[i][0], y[j][0]);
                    if constexpr (PLANES == 2) {
                        multiply_tile(sums[i][j][1], x[i][0], y[j][1]);
                        multiply_tile(sums[i][j][0], x[i][1], y[j][2]);
                        multiply_tile(sums[i][j][1], x[i][1], y[j][0]);
                    }
                }
            }
        }
    }

    INLINE void write(unsigned item) const {
        using C = typename S::C::T;
        const unsigned warp = item / 32, group = item % 32 / 4, quarter = item % 4;
        C* const c = place<typename S::C>(0) + S::c_warp(warp);
#pragma unroll
        for (unsigned i = 0; i < 2 * S::ROW_TILES; i++) {
#pragma unroll
            for (unsigned j = 0; j < 2 * S::COLUMN_TILES; j++) {
                const unsigned row = S::first_row(warp) + 8 * i + group;
                const unsigned column = S::first_column(warp) + j / 2 * 8 + 2 * quarter + j % 2;
                if (S::ROWS % (16 * S::ROW_TILES) && row >= S::ROWS) continue;
                if (S::COLUMNS % (8 * S::COLUMN_TILES) && column >= S::COLUMNS) continue;
                const auto& planes = sums[i / 2][j / 2];
                const int n = i % 2 * 2 + j % 2;
                if constexpr (PLANES == 1) c[S::c_row(row) + S::c_column(column)] = convert<C>(planes[0][n]);
                else c[S::c_row(row) + S::c_column(column)] = convert<C>(Complex<Total>{planes[0][n], planes[1][n]});
            }
        }
    }
};

template <class... Members> struct List {};
