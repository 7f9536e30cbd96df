// A block's tile of a matrix product, whose operands may lie anywhere. The caller tells where, a stage at a time.
// Needs: fragments.cuh, TILE_ROWS, TILE_COLUMNS, WARPS_DOWN, WARPS_ACROSS, SLOTS, ON_MATRIX_UNITS.
// A stage is DEPTH terms of the tile's rows and then of its columns. Sixteen threads fetch each strip of eight lines.
constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS, STRIP = 8, DEPTH = 16;
constexpr int STAGE_ELEMENTS = (TILE_ROWS + TILE_COLUMNS) * DEPTH, RESULT_PITCH = TILE_ROWS + (sizeof(Sum) == 16 ? 1 : 2);
// Warps take fragments in turns, so that a short tile is shared evenly too.
constexpr int DOWN = TILE_ROWS / 16 / WARPS_DOWN, ACROSS = TILE_COLUMNS / 8 / WARPS_ACROSS;
// So many terms stay side by side.
constexpr int RUN = sizeof(Sum) <= 4 ? 4 : 1;

// Where a term of a strip's line lies. Fragments are read, and strips written either way, with few bank conflicts.
INLINE int place_in_strip(int line, int term) {
    const int swizzle = sizeof(Sum) <= 4 ? line / 2 * 4 : line % (sizeof(Sum) == 8 ? 4 : 2) * 4 + line / 2;
    return line * DEPTH + (term ^ swizzle);
}

// A thread gives the offsets of line `threadIdx.x % 8` and of term `threadIdx.x % 16`.
// A line past the end must repeat a valid one. A term past the end is never read.
template <class T> struct StripSource {
    const T* start;
    Index line_offset, term_offset;
    int terms;
};

// A thread fetches one term of every line, or else half the terms of one line. Its neighbours tell it where those lie.
template <bool ALONG_TERMS, class T, int COUNT> INLINE void fetch_strips(Sum* first_strip, const StripSource<T> (&sources)[COUNT]) {
    const int lane = threadIdx.x % 16, first = ALONG_TERMS ? lane : place_in_strip(lane % 8, lane & 8);
    Index offsets[COUNT][STRIP];
    EACH(s, COUNT) EACH(n, STRIP)
        offsets[s][n] = __shfl_sync(~0u, ALONG_TERMS ? sources[s].line_offset : sources[s].term_offset, n, STRIP);
    EACH(s, COUNT) {
        const T* const start = element_at(sources[s].start, ALONG_TERMS ? sources[s].term_offset : sources[s].line_offset);
        const int left = sources[s].terms - (ALONG_TERMS ? lane : lane & 8);
        EACH(n, STRIP)
            fetch(first_strip + s * THREADS / 2 * DEPTH, ALONG_TERMS ? n * DEPTH + (first ^ place_in_strip(n, 0) % DEPTH) : first ^ n,
                  element_at(start, offsets[s][n]), left > (ALONG_TERMS ? 0 : n));
    }
}

// A whole warp calls it. A thread's strips lie THREADS / 2 lines apart.
template <class T, int COUNT> INLINE void fetch_strips(Sum* first_strip, const StripSource<T> (&sources)[COUNT], bool along_terms) {
    if (along_terms) fetch_strips<true>(first_strip, sources);
    else fetch_strips<false>(first_strip, sources);
}
template <class T>
INLINE void fetch_strip(Sum* strip, const T* start, Index line_offset, Index term_offset, int terms, bool along_terms) {
    const StripSource<T> sources[1] = {{start, line_offset, term_offset, terms}};
    fetch_strips(strip, sources, along_terms);
}

struct TileShape {
    int rows, columns;  // that are in use
    bool conjugates_a, conjugates_b;
};

// The warp's r-th fragment down begins at this row, and its c-th across at this column.
INLINE int first_row(int r) { return (r * WARPS_DOWN + threadIdx.x / 32 % WARPS_DOWN) * 16; }
INLINE int first_column(int c) { return (c * WARPS_ACROSS + threadIdx.x / 32 / WARPS_DOWN) * 8; }

template <class T> struct OnUnits {
    Fragment fragments[DOWN][ACROSS] = {};

    // Adds four terms to so many fragments down, and to those across that lie within `columns`.
    template <int HEIGHT> INLINE void add_four(const T* stage, int first, int columns, const TileShape& shape) {
        const int place = place_in_strip(threadIdx.x % 32 / 4, threadIdx.x % 4) ^ first;
        const T *const a = stage + first_row(0) * DEPTH + place, *const b = stage + (TILE_ROWS + first_column(0)) * DEPTH + place;
        Factor left[HEIGHT][2], right[ACROSS];
        EACH(r, HEIGHT) EACH(h, 2) left[r][h] = Factor::of(a[(16 * WARPS_DOWN * r + 8 * h) * DEPTH], shape.conjugates_a);
        EACH(c, ACROSS) right[c] = Factor::of(b[8 * WARPS_ACROSS * c * DEPTH], shape.conjugates_b);
        EACH(c, ACROSS) {
            if (c && 8 * WARPS_ACROSS * c >= columns) break;
            EACH(r, HEIGHT) fragments[r][c].add(left[r][0], left[r][1], right[c]);
        }
    }
    template <int HEIGHT> INLINE void add_some(const T* stage, int terms, const TileShape& shape) {
        if constexpr (HEIGHT > 1)
            if (shape.rows <= (HEIGHT - 1) * WARPS_DOWN * 16) return add_some<HEIGHT - 1>(stage, terms, shape);
        _Pragma("unroll 1") for (int first = 0; first < terms; first += 4) add_four<HEIGHT>(stage, first, shape.columns, shape);
    }
    INLINE void add(const T* stage, int terms, const TileShape& shape) {
        const bool is_whole = terms > DEPTH - 4 && shape.rows > TILE_ROWS - WARPS_DOWN * 16 && shape.columns > TILE_COLUMNS - WARPS_ACROSS * 8;
        if (!is_whole) return add_some<DOWN>(stage, terms, shape);
        EACH(step, DEPTH / 4) add_four<DOWN>(stage, 4 * step, TILE_COLUMNS, shape);
    }
    INLINE T value(int r, int c, int n) const { return fragments[r][c].template value<T>(n); }
};

// The same fragments in ordinary arithmetic, for any type.
template <class T> struct InRegisters {
    T sums[DOWN][ACROSS][4] = {};
    struct alignas(RUN * sizeof(T)) Run { T terms[RUN]; };

    INLINE void add(const T* stage, int terms, const TileShape& shape) {
        _Pragma("unroll 1") for (int first = 0; first < terms; first += RUN) {
            const auto run = [&](int strip_start, int line) {
                return *reinterpret_cast<const Run*>(stage + strip_start * DEPTH + place_in_strip(line, first));
            };
            Run left[DOWN][2];
            EACH(r, DOWN) EACH(h, 2) left[r][h] = run(first_row(r) + 8 * h, threadIdx.x % 32 / 4);
            EACH(c, ACROSS) EACH(i, 2) {
                const Run right = run(TILE_ROWS + first_column(c), threadIdx.x % 4 * 2 + i);
                EACH(k, RUN) EACH(r, DOWN) EACH(h, 2)
                    accumulate<ADD, MUL>(sums[r][c][2 * h + i], conjugated(left[r][h].terms[k], shape.conjugates_a),
                                         conjugated(right.terms[k], shape.conjugates_b));
            }
        }
    }
    INLINE T value(int r, int c, int n) const { return sums[r][c][n]; }
};

template <class Sums, class Walk> INLINE void sum_tile_in(Walk& walk, const TileShape& shape) {
    Sum* const shared = reinterpret_cast<Sum*>(shared_memory);
    Sums sums;
    unsigned waiting = 0;  // a byte for each stage that is on its way, with its terms; the next to be used is lowest
    int slot = 0;
    do {
        await_fetches<SLOTS - 2>();
        __syncthreads();
        waiting |= walk.fetch_stage(shared + slot * STAGE_ELEMENTS) << 8 * (SLOTS - 1);
        end_fetches();
        slot = slot + 1 < SLOTS ? slot + 1 : 0;
        if (waiting & 255) sums.add(shared + slot * STAGE_ELEMENTS, waiting & 255, shape);
    } while (waiting >>= 8);
    __syncthreads();
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    EACH(r, DOWN) EACH(c, ACROSS) EACH(n, 4)
        shared[(first_column(c) + column + n % 2) * RESULT_PITCH + first_row(r) + row + n / 2 * 8] = sums.value(r, c, n);
    __syncthreads();
}

// `walk.fetch_stage(stage)` fetches the strips of the next stage, and gives its terms, or 0 once there are no more.
template <class Walk> INLINE void sum_tile(Walk& walk, const TileShape& shape) {
    if constexpr (ON_MATRIX_UNITS) sum_tile_in<OnUnits<Sum>>(walk, shape);
    else sum_tile_in<InRegisters<Sum>>(walk, shape);
}

// After `sum_tile`.
INLINE Sum sum_at(int row, int column) { return reinterpret_cast<const Sum*>(shared_memory)[column * RESULT_PITCH + row]; }
