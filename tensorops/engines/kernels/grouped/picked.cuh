// Products of matrices that an index picks, as core/indexed/products.py describes them. Their rows, or their terms, are
// the index's entries in sorted order. A block finds its tile from the segments' ends, so the host needs no count.
// Needs: Left, Right, Out, SCATTERS, SCALING, INDEX_MODES, HAS_INNER, ROWS_IN_TILE, COLUMNS_IN_TILE, divisor.cuh.

// Tiles that run together form a band of so many rows of tiles, and share their operands in the cache.
constexpr unsigned BAND = 8;

// Strides. An operand's own mode is the result's row or column. The result's own is its row, and its other the column.
struct Matrix { Index picked, batch, own, other, inner, listed[3]; };

struct Tile {
    unsigned group, batch, first_row, first_column, first_term;
    int rows, columns, terms;  // it has no rows if there is nothing to do
    int part;                  // if it adds only a part of a long segment, or else -1
};

struct Arguments {
    ScalarBlock<Sum> block;
    const Left* left;
    const Right* right;
    const unsigned *order, *ends, *keys;
    Out* out;
    Sum* parts;
    Matrix of_left, of_right, of_out;
    Divisor inner, listed[3], in_band, in_task, batches;
    unsigned groups, rows, columns, terms, row_tiles, tiles, part_count, run_bits;

    INLINE unsigned start(unsigned group) const { return group ? ends[group - 1] * inner.extent : 0; }
    INLINE unsigned outer_of(unsigned entry) const {
        if constexpr (HAS_INNER) inner.take(entry);
        return order[entry];
    }
    INLINE Index offset(const Matrix& matrix, unsigned entry, unsigned outer) const {
        Index sum = HAS_INNER ? (Index)inner.take(entry) * matrix.inner : 0;
        _Pragma("unroll") for (int n = INDEX_MODES - 1; n > 0; n--) sum += (Index)listed[n].take(outer) * matrix.listed[n];
        return sum + (Index)outer * matrix.listed[0];
    }
    INLINE Index offset(const Matrix& matrix, unsigned entry) const { return offset(matrix, entry, outer_of(entry)); }

    template <class T> static INLINE T* first(T* tensor, const Matrix& matrix, const Tile& tile) {
        return tensor + ((Index)tile.group * matrix.picked + (Index)tile.batch * matrix.batch);
    }
    INLINE Out* out_row(const Tile& tile, unsigned row) const {
        row += tile.first_row;
        return first(out, of_out, tile) + (SCATTERS ? (Index)row * of_out.own : offset(of_out, row)) + (Index)tile.first_column * of_out.other;
    }
    INLINE Sum* part_row(const Tile& tile, unsigned row) const {
        return parts + (((unsigned long long)tile.part * batches.extent + tile.batch) * rows + tile.first_row + row) * columns + tile.first_column;
    }

    // Each group's row tiles begin at a place of their own, which leaves at most one unused before the next group's.
    INLINE void find_rows(Tile& tile, unsigned place) const {
        unsigned low = 0, high = groups;
        while (high - low > 1) {
            const unsigned middle = (low + high) / 2;
            if (start(middle) / ROWS_IN_TILE + middle <= place) low = middle;
            else high = middle;
        }
        const unsigned begin = start(low);
        tile.group = low, tile.first_row = begin + (place - begin / ROWS_IN_TILE - low) * ROWS_IN_TILE;
        tile.rows = start(low + 1) - tile.first_row, tile.terms = terms;
    }

    // A long segment is cut where the entries' numbers are multiples of a run. The parts' tasks come before the segments'.
    INLINE void find_terms(Tile& tile, unsigned task) const {
        const unsigned run = 1u << run_bits, cut = task << run_bits;
        const bool is_part = task < part_count;
        tile.group = is_part ? keys[outer_of(cut)] : task - part_count;
        unsigned begin = start(tile.group), end = start(tile.group + 1);
        if (is_part != (end - begin >= run)) tile.rows = 0;
        else if (is_part) tile.part = task, begin = cut - begin < run ? begin : cut, end = end - cut < run ? end : cut + run;
        tile.first_term = begin, tile.terms = end - begin;
    }

    INLINE Tile tile(unsigned number) const {
        Tile tile = {};
        tile.part = -1;
        unsigned band = in_task.take(number);
        tile.batch = batches.take(number);
        const unsigned within = in_band.take(band), top = band * BAND, height = row_tiles - top < BAND ? row_tiles - top : BAND;
        const unsigned row = top + within % height;
        tile.first_column = within / height * COLUMNS_IN_TILE;
        tile.columns = min((int)(columns - tile.first_column), COLUMNS_IN_TILE);
        if constexpr (SCATTERS) tile.first_row = row * ROWS_IN_TILE, tile.rows = rows - tile.first_row, find_terms(tile, number);
        else find_rows(tile, row);
        tile.rows = min(tile.rows, ROWS_IN_TILE);
        return tile;
    }

    INLINE void write(Out& place, Sum value) const { place = block.scalars.finish(SCALING, value, place); }
};

#if SCATTERS
// A thread adds one element of the parts of each long segment that begins in its run.
extern "C" __global__ void add_picked_parts(const __grid_constant__ Arguments arguments) {
    await_predecessor();
    const unsigned element = blockIdx.x * PART_THREADS + threadIdx.x, bits = arguments.run_bits, run = 1u << bits;
    Tile tile = {};
    unsigned number = element / arguments.columns / arguments.rows;
    const unsigned row = element / arguments.columns % arguments.rows;
    tile.first_column = element % arguments.columns, tile.batch = arguments.batches.take(number);
    if (number >= arguments.part_count) return;
    tile.group = arguments.keys[arguments.outer_of(number << bits)];
    const unsigned begin = arguments.start(tile.group), end = arguments.start(tile.group + 1);
    if (end - begin < run || (number << bits) - begin >= run) return;
    Sum sum = nothing();
    _Pragma("unroll 16") for (tile.part = number; tile.part < (end + run - 1) >> bits; tile.part++)
        sum = apply<ADD>(sum, *arguments.part_row(tile, row));
    arguments.write(*arguments.out_row(tile, row), sum);
}
#endif
