// The method THIN. A block takes many rows of one group, with all the columns and terms. It keeps b in shared memory,
// and each warp takes a's elements from memory straight to the matrix units.
// Needs: table.cuh, fragments.cuh, THREADS, RESIDENT, MOST_DIGITS, MOST_TERMS, MOST_COLUMNS.

// A term of a, or a column of the result, as a function of a row's digits.
struct alignas(16) Line {
    int strides[MOST_DIGITS];
    Sum* start;
    int group, number;  // the line's place in its group

    template <int DIGITS> INLINE Sum& at(const int (&digits)[DIGITS]) const {
        int offset = 0;
        EACH(d, DIGITS) offset += digits[d] * strides[d];
        return *element_at(start, offset);
    }
};
struct Shared {
    Line terms[MOST_TERMS], columns[MOST_COLUMNS];
    int term_count, column_count;
    alignas(16) Sum b[1];  // four terms of every column, then the next four
};

// Lists the lines of one kind, and counts them.
INLINE void list_lines(const Arguments& arguments, const Job& job, Kind kind, int n, Line* lines, int& count) {
    const Product& product = arguments.product(job);
    int total = 0, group = -1, number = 0;
    for (int own = product.first_group[kind], end = own + product.group_count[kind]; own < end; own++) {
        if (n >= total) group = own, number = n - total;
        total += arguments.size(own);
    }
    if (n == 0) count = total;
    if (n >= total) return;
    const Tensor tensor = kind == TERMS ? IN_A : IN_C;
    const Block block = arguments.block(job, tensor, job.spans[ROWS].group, group);
    Line line{{}, arguments.start<Sum>(job, tensor, block) + arguments.offset(block, kind, group, number), group, number};
    EACH(d, MOST_DIGITS) line.strides[d] = arguments.stride(block, ROWS, d);
    lines[n] = line;
}

// Keeps a float's conversion inside the loop. Moved out of it, the doubles would not fit the registers.
template <class T> INLINE T pinned(T& value) {
#ifdef __CUDA_ARCH__
    if constexpr (same<T, float>) asm volatile("" : "+f"(value));
#endif
    return value;
}

// A warp holds all the terms of 16 HEIGHT rows at a time, so that many reads are under way at once.
template <int HEIGHT, int DIGITS, bool IS_SCALED>
INLINE void multiply_rows(const Arguments& arguments, const Job& job, const Shared& shared) {
    constexpr int STEPS = MOST_TERMS / 4 / HEIGHT;
    const Span span = job.spans[ROWS];
    const int* const group = arguments.group(span.group);
    const int terms = shared.term_count, columns = shared.column_count, pitch = (columns + 7) / 8 * 32;
    const int end = min(span.first + span.count, *group), lane = threadIdx.x % 32;
    const Finishing finishing(arguments);
    for (int first = span.first + threadIdx.x / 32 * 16 * HEIGHT; first < end; first += THREADS / 2 * HEIGHT) {
        int digits[2 * HEIGHT][DIGITS] = {};
        EACH(h, 2 * HEIGHT) digits[h][0] = min(first + 8 * h + lane / 4, end - 1);
        EACH(d, DIGITS - 1) if (d + 1 < arguments.digits[ROWS]) {
            const unsigned extent = group[1 + d];
            EACH(h, 2 * HEIGHT) digits[h][d + 1] = digits[h][d] / extent, digits[h][d] -= digits[h][d + 1] * extent;
        }
        Sum held[STEPS][2 * HEIGHT];
        EACH(k, STEPS) {
            if (4 * k >= terms) break;
            const Line term = shared.terms[min(4 * k + lane % 4, terms - 1)];
            EACH(h, 2 * HEIGHT) held[k][h] = 4 * k + lane % 4 < terms ? term.at(digits[h]) : Sum{};
        }
        _Pragma("unroll 1") for (int left = 0; left < columns; left += 8) {
            Fragment fragments[HEIGHT] = {};
            EACH(k, STEPS) {
                if (4 * k >= terms) break;
                const Factor right = Factor::of(shared.b[k * pitch + 4 * left + lane], arguments.is_conjugated[1]);
                const auto factor = [&](int h) { return Factor::of(pinned(held[k][h]), arguments.is_conjugated[0]); };
                EACH(r, HEIGHT) fragments[r].add(factor(2 * r), factor(2 * r + 1), right);
            }
            EACH(i, 2) {
                const int number = left + lane % 4 * 2 + i;
                const Line column = shared.columns[min(number, columns - 1)];
                EACH(h, 2 * HEIGHT) {
                    const Sum value = fragments[h / 2].template value<Sum>(h % 2 * 2 + i);
                    Sum& out = column.at(digits[h]);
                    if ((number < columns) & (first + 8 * h + lane / 4 < end)) finishing.write<IS_SCALED>(out, value);
                }
            }
        }
    }
}

// The usual cases have loops of their own, with fewer instructions.
template <int HEIGHT> INLINE void multiply_rows(const Arguments& arguments, const Job& job, const Shared& shared) {
    if (arguments.scaling) multiply_rows<HEIGHT, MOST_DIGITS, true>(arguments, job, shared);
    else if (arguments.digits[ROWS] > 1) multiply_rows<HEIGHT, MOST_DIGITS, false>(arguments, job, shared);
    else multiply_rows<HEIGHT, 1, false>(arguments, job, shared);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) grouped_thin(const __grid_constant__ Arguments arguments) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    const Job job = arguments.job();
    for (int n = threadIdx.x; n < MOST_TERMS + MOST_COLUMNS; n += THREADS) {
        if (n < MOST_TERMS) list_lines(arguments, job, TERMS, n, shared.terms, shared.term_count);
        else list_lines(arguments, job, COLUMNS, n - MOST_TERMS, shared.columns, shared.column_count);
    }
    __syncthreads();
    await_predecessor();
    const int terms = shared.term_count, columns = shared.column_count, width = (columns + 7) / 8 * 8;
    for (int n = threadIdx.x; n < (terms + 3) / 4 * 4 * width; n += THREADS) {
        const int term = n / (4 * width) * 4 + n % 4, column = n / 4 % width;
        const Line &down = shared.terms[min(term, terms - 1)], &across = shared.columns[min(column, columns - 1)];
        const Block block = arguments.block(job, IN_B, across.group, down.group);
        const Index offset = arguments.offset(block, COLUMNS, across.group, across.number) + arguments.offset(block, TERMS, down.group, down.number);
        fetch(shared.b, n, arguments.start<const Sum>(job, IN_B, block) + offset, term < terms && column < columns && !is_hole(block));
    }
    end_fetches(), await_fetches<0>();
    __syncthreads();
    if (terms <= MOST_TERMS / 2) multiply_rows<2>(arguments, job, shared);
    else multiply_rows<1>(arguments, job, shared);
    admit_successor();
}
