// Picked products of any type and any strides. The result's columns are the rows of tile_sums.cuh, which lie side by side.
// Needs: picked.cuh, tile_sums.cuh, CONJUGATES_LEFT, CONJUGATES_RIGHT, LEFT_ALONG_TERMS, RIGHT_ALONG_TERMS.

// A thread's share in fetching one operand. It keeps to the same line of so many strips.
template <class T, int LINES, bool ALONG_TERMS> struct Fetcher {
    static constexpr int STRIPS = (2 * LINES + THREADS - 1) / THREADS;
    const T* start;
    int lines;
    Index line_offsets[STRIPS];

    static INLINE int first_line(int n) { return (n * THREADS + threadIdx.x) / 16 * STRIP; }
    INLINE int line(int n) const { return min(first_line(n) + (int)threadIdx.x % STRIP, lines - 1); }

    INLINE void fetch(Sum* stage, Index term_offset, int terms) const {
        EACH(n, STRIPS) if (first_line(n) / 16 * 16 < lines)
            fetch_strip(stage + first_line(n) * DEPTH, start, line_offsets[n], term_offset, terms, ALONG_TERMS);
    }
};

struct PickedWalk {
    const Arguments& arguments;
    const Tile& tile;
    Fetcher<Left, ROWS_IN_TILE, LEFT_ALONG_TERMS> left;
    Fetcher<Right, COLUMNS_IN_TILE, RIGHT_ALONG_TERMS> right;
    int done;
    unsigned outer;  // of the thread's term in the next stage

    INLINE unsigned own_term() const { return tile.first_term + min(done + (int)threadIdx.x % DEPTH, tile.terms - 1); }

    INLINE void begin() {
        left.start = Arguments::first(arguments.left, arguments.of_left, tile), left.lines = tile.rows;
        right.start = Arguments::first(arguments.right, arguments.of_right, tile), right.lines = tile.columns;
        EACH(n, left.STRIPS) {
            const unsigned row = tile.first_row + left.line(n);
            left.line_offsets[n] = SCATTERS ? (Index)row * arguments.of_left.own : arguments.offset(arguments.of_left, row);
        }
        EACH(n, right.STRIPS) right.line_offsets[n] = (Index)(tile.first_column + right.line(n)) * arguments.of_right.own;
        if (SCATTERS && tile.terms) outer = arguments.outer_of(own_term());
    }

    INLINE Index term_offset(const Matrix& matrix) const {
        return SCATTERS ? arguments.offset(matrix, own_term(), outer) : (Index)own_term() * matrix.other;
    }

    INLINE int fetch_stage(Sum* stage) {
        const int terms = min(tile.terms - done, DEPTH);
        if (terms <= 0) return 0;
        right.fetch(stage, term_offset(arguments.of_right), terms);
        left.fetch(stage + COLUMNS_IN_TILE * DEPTH, term_offset(arguments.of_left), terms);
        done += DEPTH;
        if constexpr (SCATTERS) outer = arguments.outer_of(own_term());
        return terms;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) picked(const __grid_constant__ Arguments arguments) {
    await_predecessor();
    const Tile tile = arguments.tile(blockIdx.x);
    if (tile.rows <= 0) return;
    PickedWalk walk{arguments, tile};
    walk.begin();
    sum_tile(walk, {tile.columns, tile.rows, CONJUGATES_RIGHT, CONJUGATES_LEFT});
    _Pragma("unroll 4") for (int row = threadIdx.x / 32; row < tile.rows; row += THREADS / 32) {
        Out* const out = arguments.out_row(tile, row);
        for (int column = threadIdx.x % 32; column < tile.columns; column += 32) {
            if (SCATTERS && tile.part >= 0) arguments.part_row(tile, row)[column] = sum_at(column, row);
            else arguments.write(out[(Index)column * arguments.of_out.other], sum_at(column, row));
        }
    }
}
