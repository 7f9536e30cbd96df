// The method TILES. A block computes one tile of a product. Each strip of the tile lies in one group, and so does each stage.
// Needs: table.cuh, tile_sums.cuh.

// A number's first digit, and all the others.
struct Digits {
    int low, high;
    static INLINE Digits of(unsigned number, unsigned extent) { return {(int)(number % extent), (int)(number / extent)}; }
};

// A thread's share in fetching one operand. It keeps to the same line of so many strips.
template <class T, Tensor TENSOR, int LINES> struct Fetcher {
    static constexpr Kind KIND = TENSOR == IN_A ? ROWS : COLUMNS;
    static constexpr int STRIPS = (2 * LINES + THREADS - 1) / THREADS;
    struct { int group, line; Block block; const T* start; Index line_offset, strides[2]; bool is_used; } strips[STRIPS];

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
            own.start = arguments.start<const T>(job, TENSOR, own.block);
            own.is_used = first_line(n) < job.spans[KIND].count && !(TENSOR == IN_B && is_hole(own.block));
            EACH(digit, 2) own.strides[digit] = arguments.stride(own.block, TERMS, digit);
        }
        EACH(n, STRIPS) strips[n].line_offset = arguments.offset(strips[n].block, KIND, strips[n].group, strips[n].line);
    }

    INLINE void fetch(const Arguments& arguments, Sum* stage, const Span& rest, Digits term, int terms) const {
        if (2 * LINES < THREADS && first_line(0) >= LINES) return;
        StripSource<T> sources[STRIPS];
        EACH(n, STRIPS) {
            const auto& own = strips[n];
            sources[n] = {own.start, own.line_offset, term.low * own.strides[0] + term.high * own.strides[1], own.is_used ? terms : 0};
        }
        if (arguments.digits[TERMS] > 2)
            EACH(n, STRIPS) sources[n].term_offset = arguments.offset(strips[n].block, TERMS, rest.group, rest.first + threadIdx.x % DEPTH);
        fetch_strips(stage + first_line(0) * DEPTH, sources, arguments.along_terms[TENSOR]);
    }
};

struct TableWalk {
    const Arguments& arguments;
    const Job& job;
    Span rest;
    int size = 0, extent = 1;  // of the group of terms, or 0 before it is entered; and of its first digit
    Digits term, step;         // the thread's term, and DEPTH
    Fetcher<A, IN_A, TILE_ROWS> a;
    Fetcher<B, IN_B, TILE_COLUMNS> b;

    INLINE int fetch_stage(Sum* stage) {
        if (!rest.count) return 0;
        if (!size) {
            size = arguments.size(rest.group), extent = arguments.digits[TERMS] > 1 ? arguments.group(rest.group)[1] : size;
            a.enter_next_group(arguments, job), b.enter_next_group(arguments, job);
            term = Digits::of(rest.first + threadIdx.x % DEPTH, extent), step = Digits::of(DEPTH, extent);
        }
        const int terms = min(size - rest.first, DEPTH);
        a.fetch(arguments, stage, rest, term, terms), b.fetch(arguments, stage + TILE_ROWS * DEPTH, rest, term, terms);
        term.low += step.low, term.high += step.high;
        if (term.low >= extent) term.low -= extent, term.high++;
        rest.first += DEPTH, rest.count -= DEPTH;
        if (rest.first >= size) rest.group++, rest.first = size = 0;
        return terms;
    }
};

// A thread writes one row's share of the columns, a strip at a time. It counts through their first two digits itself.
template <bool IS_SCALED> INLINE void write_tile(const Arguments& arguments, const Job& job) {
    constexpr int SHARE = TILE_COLUMNS * TILE_ROWS / THREADS;
    const int row = threadIdx.x % TILE_ROWS, lane = row % STRIP;
    if (row >= job.spans[ROWS].count) return;
    const Span rows = arguments.moved<STRIP>(job.spans[ROWS], row - lane);
    if (rows.first + lane >= arguments.size(rows.group)) return;
    const Finishing finishing(arguments);
    int column = threadIdx.x / TILE_ROWS * SHARE;
    Span rest = arguments.moved<STRIP>(job.spans[COLUMNS], column);
    rest.count = min(rest.count, SHARE);
    while (rest.count > 0) {
        const Block block = arguments.block(job, IN_C, rows.group, rest.group);
        const int* const group = arguments.group(rest.group);
        const int size = *group, extent = arguments.digits[COLUMNS] > 1 ? group[1] : size;
        const int plane = arguments.digits[COLUMNS] > 2 ? extent * group[2] : size;
        const Index step = arguments.stride(block, COLUMNS, 0), leap = arguments.stride(block, COLUMNS, 1) - (extent - 1) * step;
        Out* const start = arguments.result(job, block) + arguments.offset(block, ROWS, rows.group, rows.first + lane);
        Index offset = arguments.offset(block, COLUMNS, rest.group, rest.first);
        const int count = min(plane - rest.first % plane, rest.count);
        int to_go = extent - rest.first % extent;
        for (int done = 0; done < count; done += STRIP) {
            Out *places[STRIP], values[STRIP] = {};
            EACH(n, STRIP) {
                places[n] = element_at(start, offset);
                offset += --to_go ? step : leap, to_go = to_go ? to_go : extent;
            }
            if (IS_SCALED && finishing.scaling == ALPHA_AND_BETA) EACH(n, STRIP) if (done + n < count) values[n] = *places[n];
            EACH(n, STRIP) if (done + n < count) finishing.write<IS_SCALED>(values[n], sum_at(row, column + done + n));
            EACH(n, STRIP) if (done + n < count) *places[n] = values[n];
        }
        const int taken = rest.first + count < size ? count : (size + STRIP - 1) / STRIP * STRIP - rest.first;
        column += taken, rest = arguments.moved<STRIP>(rest, taken);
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
    if (arguments.scaling) write_tile<true>(arguments, job);
    else write_tile<false>(arguments, job);
}
