// The tables of a grouped problem, as engines/grouped/tables.py writes them, behind what engines/cpu/grouped.py adds.
// docs/blocks.md explains the words. This part is the same for every type.
#pragma once

enum { BATCH, ROW_KIND, COLUMN_KIND, TERM_KIND, KINDS };
enum { MULTIPLY_TILES, SUM_ELEMENTS, COPY_BLOCKS };  // Grouped.method
// The limits of a job and of its buffers. engines/cpu/grouped.py has the first and the last of them too.
enum { MOST_COLUMNS_IN_JOB = 512, MOST_ROWS_AT_ONCE = 1536, MOST_ROW_PIECES = 24, MOST_DEPTH = 512, STAGE = 16 };
enum { STRIPS_AHEAD = 2, DEPTH_BYTES = 2048, A_BYTES = 192 << 10, GROUPED_SCRATCH_BYTES = 3 << 19 };

typedef struct { int32_t group, first, count; } Span;
typedef struct { int32_t product, part; Span spans[KINDS]; } Job;
typedef struct { int32_t first_group[KINDS], group_count[KINDS], first_block[TENSORS], part_stride; } GroupedProduct;
// An offset, and then a stride for each digit.
typedef const Word *Block;
INLINE bool is_hole(Block block) { return *block == INT64_MIN; }

typedef struct {
    GroupedHead head;
    Word products_at, blocks_at, groups_at;
    int32_t digits[KINDS], first_digit[KINDS], block_words, group_words;
    int32_t input_count, scaling, is_conjugated[2], along_terms[2], lanes, unused;
    Job jobs[];
} Grouped;

// A job under way.
typedef struct {
    const Grouped *table;
    const Job *job;
    const GroupedProduct *product;
    char *tensors[TENSORS];
    Word itemsize, batch;
} Errand;

// Its size, and then its extents.
INLINE const int32_t *group_of(const Grouped *table, Word number) {
    return (const int32_t *)((const char *)table->jobs + table->groups_at) + number * table->group_words;
}

// `first` and `second` are groups of the tensor's two sides.
INLINE Block block_of(const Errand *errand, int tensor, Word first, Word second) {
    const GroupedProduct *const own = errand->product;
    const int slow = tensor == B ? COLUMN_KIND : ROW_KIND, fast = tensor == OUT ? COLUMN_KIND : TERM_KIND;
    const Word place = (first - own->first_group[slow]) * own->group_count[fast] + second - own->first_group[fast];
    const Block blocks = (Block)((const char *)errand->table->jobs + errand->table->blocks_at);
    return blocks + (own->first_block[tensor] + place) * errand->table->block_words;
}

// Lists where the lines of a piece lie in a block, in bytes. A piece is a span within one group.
static void lay_out(Word *restrict offsets, const Errand *errand, Block block, int kind, Span piece) {
    const int32_t *const extents = group_of(errand->table, piece.group) + 1;
    const Word *const strides = block + 1 + errand->table->first_digit[kind];
    const int digits = errand->table->digits[kind];
    // The first digits that continue each other in this block make one run.
    uint32_t run = 1;
    Word step = 0;
    int first = 0;
    for (; first < digits && (run == 1 || extents[first] == 1 || strides[first] == step * run); run *= (uint32_t)extents[first++])
        if (run == 1) step = strides[first];
    step *= errand->itemsize;
    uint32_t outer = (uint32_t)piece.first / run, inner = (uint32_t)piece.first % run;
    for (Word left = piece.count; left > 0; outer++, inner = 0) {
        Word start = 0;
        uint32_t rest = outer;
        for (int d = first; d < digits - 1; rest /= (uint32_t)extents[d++]) start += rest % (uint32_t)extents[d] * strides[d];
        if (first < digits) start += rest * strides[digits - 1];
        start = start * errand->itemsize + inner * step;
        const Word count = least(run - inner, left);
        for (Word n = 0; n < count; n++, start += step) offsets[n] = start;
        offsets += count, left -= count;
    }
}

INLINE char *block_start(const Errand *errand, int tensor, Block block) {
    return errand->tensors[tensor] + *block * errand->itemsize;
}

// The same, at the errand's line of the batch.
INLINE char *start_in_batch(const Errand *errand, int tensor, Block block) {
    Word offset = 0;
    const Span line = {errand->job->spans[BATCH].group, (int32_t)errand->batch, 1};
    if (errand->table->digits[BATCH]) lay_out(&offset, errand, block, BATCH, line);
    return block_start(errand, tensor, block) + offset;
}

INLINE Word padded(Word count, Word unit) { return (count + unit - 1) / unit * unit; }

// Takes a piece of at most so many lines from the front of a span, whose groups are padded to multiples of `unit`.
INLINE Span take_piece(const Grouped *table, Span *rest, Word unit, Word most) {
    const Word size = *group_of(table, rest->group);
    const Span piece = {rest->group, rest->first, (int32_t)least(least(size - rest->first, rest->count), most)};
    if (piece.first + piece.count < size) rest->first += piece.count, rest->count -= piece.count;
    else *rest = (Span){rest->group + 1, 0, rest->count - (int32_t)(padded(size, unit) - piece.first)};
    return piece;
}

typedef struct {
    Word count, lines;  // with the padding of `unit`
    Span at[MOST_DEPTH];
} Pieces;

// Takes pieces until they have so many lines, where each counts as a multiple of `taken_unit`.
static void take_pieces(Pieces *pieces, const Grouped *table, Span *rest, Word unit, Word taken_unit, Word most_lines,
                        Word most_pieces) {
    for (pieces->count = pieces->lines = 0; rest->count > 0 && pieces->lines < most_lines && pieces->count < most_pieces;) {
        pieces->at[pieces->count] = take_piece(table, rest, unit, most_lines - pieces->lines);
        pieces->lines += padded(pieces->at[pieces->count++].count, taken_unit);
    }
}

INLINE bool is_run(const Word *offsets, Word count, Word itemsize) {
    Word differences = 0;
    for (Word n = 1; n < count; n++) differences |= offsets[n] - offsets[n - 1] - itemsize;
    return !differences;
}

// Where a vector of the result's rows goes, for one piece of its columns.
typedef struct {
    char *start, *last;  // of the block; and of the last row, in the block's first column
    const Word *rows, *columns;
    Word count;
    bool is_run, is_whole;  // the rows lie side by side; and they also fill a vector
} Outlet;

// A thread's scratch.
typedef struct {
    _Alignas(LINE_BYTES) char a[A_BYTES], b[MOST_COLUMNS_IN_JOB * DEPTH_BYTES];
    Word lines[MOST_ROWS_AT_ONCE], terms[MOST_DEPTH], columns[MOST_ROW_PIECES][MOST_COLUMNS_IN_JOB];
    bool are_runs[MOST_ROWS_AT_ONCE];
    Outlet outlets[MOST_ROWS_AT_ONCE];
    Pieces pieces[KINDS];
} Desk;
_Static_assert(sizeof(Desk) <= GROUPED_SCRATCH_BYTES, "the scratch must hold a desk");
