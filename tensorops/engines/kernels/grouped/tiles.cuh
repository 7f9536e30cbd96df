// The method TILES. A block computes one tile of a product. Each strip of the tile lies in one group, and so does each stage.
// Needs: table.cuh, tile_sums.cuh.

// A thread's share in fetching one operand. It keeps to the same line of so many strips.
template <class T, Tensor TENSOR, int LINES> struct Fetcher {
    static constexpr Kind KIND = TENSOR == IN_A ? ROWS : COLUMNS;
    static constexpr int STRIPS = (2 * LINES + THREADS - 1) / THREADS;
    struct { int group, line; Block block; const T* start; Index line_offset, strides[2]; } strips[STRIPS];

    static INLINE int first_line(int n) { return (n * THREADS + threadIdx.x) / 16 * STRIP; }

    INLINE void find_lines(const Arguments& arguments, const Job& job) {
        const Span span = job.spans[KIND];
        EACH(n, STRIPS) {
            const Span own = arguments.moved<STRIP>(span, min(first_line(n), span.count - STRIP));
            strips[n].group = own.group;
            strips[n].line = min(own.first + (int)threadIdx.x % STRIP, arguments.size(own.group) - 1);
            strips[n].block = arguments.block(job, TENSOR, own.group, job.spans[TERMS].group - 1);
        }
    }

    INLINE void enter_next_group(const Arguments& arguments, const Job& job) {
        EACH(n, STRIPS) {
            auto& own = strips[n];
            own.block += arguments.block_words;
            own.start = TENSOR == IN_B && is_hole(own.block) ? nullptr : arguments.start<const T>(job, TENSOR, own.block);
            EACH(digit, 2) own.strides[digit] = arguments.stride(own.block, TERMS, digit);
        }
        EACH(n, STRIPS) strips[n].line_offset = arguments.offset(strips[n].block, KIND, strips[n].group, strips[n].line);
    }

    // The thread's term is `term` of its group, which is `low` in the first digit and `high` in the others.
    INLINE void fetch(const Arguments& arguments, const Job& job, Sum* stage, int group, int term, int low, int high, int terms) const {
        EACH(n, STRIPS) {
            if (first_line(n) / 16 * 16 >= job.spans[KIND].count) break;
            const auto& own = strips[n];
            const Index term_offset = arguments.digits[TERMS] > 2 ? arguments.offset(own.block, TERMS, group, term)
                                                                  : low * own.strides[0] + high * own.strides[1];
            const int wanted = TENSOR == IN_B && !own.start ? 0 : terms;
            fetch_strip(stage + first_line(n) * DEPTH, own.start, own.line_offset, term_offset, wanted, arguments.along_terms[TENSOR]);
        }
    }
};

struct TableWalk {
    const Arguments& arguments;
    const Job& job;
    Span rest;
    int size = 0;         // of the group of terms, or 0 before it is entered
    unsigned extent = 1;  // of its first digit
    Fetcher<A, IN_A, TILE_ROWS> a;
    Fetcher<B, IN_B, TILE_COLUMNS> b;

    INLINE int fetch_stage(Sum* stage) {
        if (!rest.count) return 0;
        if (!size) {
            size = arguments.size(rest.group);
            if (arguments.digits[TERMS] > 1) extent = arguments.group(rest.group)[1];
            a.enter_next_group(arguments, job), b.enter_next_group(arguments, job);
        }
        const int terms = min(size - rest.first, DEPTH), term = rest.first + min((int)threadIdx.x % DEPTH, terms - 1);
        const int high = arguments.digits[TERMS] > 1 ? term / extent : 0, low = term - high * extent;
        a.fetch(arguments, job, stage, rest.group, term, low, high, terms);
        b.fetch(arguments, job, stage + TILE_ROWS * DEPTH, rest.group, term, low, high, terms);
        rest.first += DEPTH, rest.count -= DEPTH;
        if (rest.first >= size) rest.group++, rest.first = size = 0;
        return terms;
    }
};

// A thread writes one row, a strip of columns at a time. The eight threads of a strip work out a column each.
INLINE void write_tile(const Arguments& arguments, const Job& job) {
    constexpr int STEP = THREADS / TILE_ROWS * STRIP;
    const int row = threadIdx.x % TILE_ROWS, lane = threadIdx.x % STRIP, count = job.spans[ROWS].count;
    if (row / 32 * 32 >= count) return;
    const Span rows = arguments.moved<STRIP>(job.spans[ROWS], min(row - lane, count - STRIP));
    const bool has_row = row < count && rows.first + lane < arguments.size(rows.group);
    const Finishing finishing(arguments);
    int column = threadIdx.x / TILE_ROWS * STRIP;
    for (Span rest = arguments.moved<STRIP>(job.spans[COLUMNS], column); rest.count > 0; rest = arguments.moved<STRIP>(rest, 0)) {
        const Block block = arguments.block(job, IN_C, rows.group, rest.group);
        Out* const start = arguments.result(job, block) + arguments.offset(block, ROWS, rows.group, rows.first + has_row * lane);
        const int size = arguments.size(rest.group);
        for (; rest.count > 0 && rest.first < size; rest.first += STEP, rest.count -= STEP, column += STEP) {
            const Index own = arguments.offset(block, COLUMNS, rest.group, min(rest.first + lane, size - 1));
            const int wanted = has_row ? size - rest.first : 0;
            Out* places[STRIP];
            EACH(n, STRIP) places[n] = element_at(start, __shfl_sync(~0u, own, n, STRIP));
            Out values[STRIP] = {};
            if (finishing.scaling == ALPHA_AND_BETA) EACH(n, STRIP) if (n < wanted) values[n] = *places[n];
            EACH(n, STRIP) finishing.write(values[n], sum_at(row, column + n));
            EACH(n, STRIP) if (n < wanted) *places[n] = values[n];
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) grouped_tiles(const __grid_constant__ Arguments arguments) {
    const Job job = arguments.job();
    TableWalk walk{arguments, job, job.spans[TERMS]};
    walk.a.find_lines(arguments, job), walk.b.find_lines(arguments, job);
    await_predecessor();
    const bool conjugates[2] = {arguments.is_conjugated[0] != 0, arguments.is_conjugated[1] != 0};
    sum_tile(walk, {job.spans[ROWS].count, job.spans[COLUMNS].count, conjugates[0], conjugates[1]});
    admit_successor();
    write_tile(arguments, job);
}
