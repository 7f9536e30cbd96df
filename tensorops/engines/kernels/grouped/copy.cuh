// The method COPY. A block moves some rows and columns of one block through shared memory, and writes along the rows.
// Needs: table.cuh, fragments.cuh, THREADS, MOST_LINES.
struct Offsets { Index source, target; };
struct Shared {
    Offsets rows[MOST_LINES], columns[MOST_LINES];
    alignas(16) Sum tile[1];
};

// Shares the cells of a grid among the threads, with neighbours along its fast side.
template <class Action> INLINE void for_cells(int fast_count, int slow_count, Action act) {
    const int fast_step = THREADS % fast_count, slow_step = THREADS / fast_count;
    int fast = threadIdx.x % fast_count, slow = threadIdx.x / fast_count;
#pragma unroll 4
    for (int cell = threadIdx.x; cell < fast_count * slow_count; cell += THREADS) {
        act(fast, slow);
        fast += fast_step, slow += slow_step;
        if (fast >= fast_count) fast -= fast_count, slow++;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) grouped_copy(const __grid_constant__ Arguments arguments) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    const Job job = arguments.job();
    const Span rows = job.spans[ROWS], columns = job.spans[COLUMNS];
    const bool has_source = job.spans[TERMS].count > 0;
    const Block to = arguments.block(job, IN_C, rows.group, columns.group);
    const Block from = has_source ? arguments.block(job, IN_A, rows.group, job.spans[TERMS].group) : to;
    const auto offsets = [&](Kind kind, Span span, int line) {
        return Offsets{arguments.offset(from, kind, span.group, span.first + line), arguments.offset(to, kind, span.group, span.first + line)};
    };
    for (int line = threadIdx.x; line < rows.count + columns.count; line += THREADS) {
        if (line < rows.count) shared.rows[line] = offsets(ROWS, rows, line);
        else shared.columns[line - rows.count] = offsets(COLUMNS, columns, line - rows.count);
    }
    __syncthreads();
    await_predecessor();

    const int pitch = rows.count | 1;
    const Sum* const source = arguments.start<const Sum>(job, IN_A, from);
    const auto read = [&](int row, int column) {
        fetch(shared.tile, column * pitch + row, element_at(source, shared.rows[row].source + shared.columns[column].source), has_source);
    };
    if (arguments.along_terms[0]) for_cells(columns.count, rows.count, [&](int column, int row) { read(row, column); });
    else for_cells(rows.count, columns.count, read);
    end_fetches();
    Sum* const target = arguments.result(job, to);
    const Finishing finishing(arguments);
    await_fetches<0>();
    __syncthreads();
    for_cells(rows.count, columns.count, [&](int row, int column) {
        const Sum value = conjugated(shared.tile[column * pitch + row], arguments.is_conjugated[0]);
        finishing.write(*element_at(target, shared.rows[row].target + shared.columns[column].target), value);
    });
}
