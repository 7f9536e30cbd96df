// From a warpgroup's sums to the result. They pass through shared memory a strip of columns at a time,
// so that neighbouring lanes write neighbouring elements, whichever way the result lies.

using Out = Result::First::Type;
using Staged = Result::Staged;
constexpr unsigned STRIP = Result::TERMS, TILE_COLUMNS = COLUMNS / PARTS;

// If columns lie side by side, a warp stores its own rows, and need not wait for the others.
INLINE void meet_team(unsigned group) {
    if constexpr (Result::THREADS == 32) meet_warp();
    else meet(STORE_BARRIER + group, 128);
}
INLINE unsigned team_row() { return Result::THREADS == 32 ? threadIdx.x % 128 / 32 * 16 : 0; }

INLINE Staged* staged_at(Staged* strip, unsigned row, unsigned column) {
    return strip + (Result::TERMS_FIRST ? row * Result::PITCH + column : column * Result::PITCH + row);
}

template <class T> INLINE void stage_pair(T* strip, unsigned row, unsigned column, Real x, Real y) {
    T* const first = staged_at(strip, row, column);
    if constexpr (PARTS == 2) {
        *first = T{x, y};
    } else if constexpr (sizeof(T) == 2) {
        const unsigned both = rounded_pair(x, y, T{});
        if constexpr (Result::TERMS_FIRST) *reinterpret_cast<unsigned*>(first) = both;
        else first->bits = both, first[Result::PITCH].bits = both >> 16;
    } else if constexpr (Result::TERMS_FIRST) {
        *reinterpret_cast<Vector<T, 2>*>(first) = {{x, y}};
    } else {
        *first = x, first[Result::PITCH] = y;
    }
}

// The factors that follow the product are read at the very end, when waiting for memory would hold everything up.
INLINE void announce_factors(const Arguments& arguments, Corner corner) {
    EACH(r, ROW_BLOCKS) EACH(s, (TILE_COLUMNS + STRIP - 1) / STRIP)
        Share<Result, Result::Tensors>::announce(arguments, {corner.batch, corner.own + 64 * r + team_row(), corner.term + s * STRIP});
}

template <class T> INLINE void store(const Sums& sums, T* strip, const Arguments& arguments, Corner corner, unsigned group) {
    using W = Walk<Result>;
    Scaling scaling = SCALING;
    const Scalars<Sum> scalars = arguments.block.scalars.resolved(scaling);
    EACH(r, ROW_BLOCKS) EACH(s, (TILE_COLUMNS + STRIP - 1) / STRIP) {
        const unsigned width = least(STRIP, TILE_COLUMNS - s * STRIP);
        const Corner at = {corner.batch, corner.own + 64 * r + team_row(), corner.term + s * STRIP};
        Share<Result, Result::Tensors> factors;
        factors.fetch(arguments, at, width);
        meet_team(group);
        EACH(j, STRIP * PARTS / 8) EACH(h, 2) if (j * 8 < width * PARTS) {
            const Real(&block)[4] = sums[r][(s * STRIP * PARTS / 8 + j) % (COLUMNS / 8)];
            stage_pair(strip, lane_row(h), (8 * j + 2 * lane_quarter()) / PARTS, block[2 * h], block[2 * h + 1]);
        }
        meet_team(group);
        EACH(n, W::COUNT) if (W::has(n) && (width == STRIP || W::term(n) < width) && W::is_inside(at, n)) {
            const auto run = *reinterpret_cast<const Vector<T, W::RUN>*>(staged_at(strip, team_row() + W::own(n), W::term(n)));
            Out* const destination = W::address<Result::First>(arguments, at, n);
            Vector<Out, W::RUN> finished = {};
            if (scaling == ALPHA_AND_BETA) finished = *reinterpret_cast<const Vector<Out, W::RUN>*>(destination);
            EACH(e, W::RUN) {
                if constexpr (SCALING == UNSCALED && same<Result::Tensors, List<>>) finished.at[e] = convert<Out>(run.at[e]);
                else finished.at[e] = scalars.finish(scaling, factors.times(convert<Sum>(run.at[e]), n, e), finished.at[e]);
            }
            store_vector(destination, finished);
        }
    }
}

// A sum that is split among blocks goes to the workspace, as one dense array for each split.
constexpr unsigned long long RESULT_SIZE = (unsigned long long)BATCH * Result::ALL_OWN * Result::ALL_TERMS;
INLINE Sum* partial_sums(const Arguments& arguments, unsigned split) {
    return reinterpret_cast<Sum*>(arguments.workspace + Result::WORKSPACE_OFFSET) + split * RESULT_SIZE;
}

INLINE void store_partly(const Sums& sums, const Arguments& arguments, Corner corner, unsigned split) {
    Real* const matrix = reinterpret_cast<Real*>(partial_sums(arguments, split) + corner.batch * (RESULT_SIZE / BATCH));
    EACH(r, ROW_BLOCKS) EACH(j, COLUMNS / 8) EACH(i, 4) {
        const unsigned row = corner.own + 64 * r + lane_row(i / 2), column = corner.term * PARTS + 8 * j + 2 * lane_quarter() + i % 2;
        if (row < Result::ALL_OWN && column < Result::ALL_TERMS * PARTS) matrix[row * Result::ALL_TERMS * PARTS + column] = sums[r][j][i];
    }
}
