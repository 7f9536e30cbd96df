// The tables of a grouped problem, as engines/grouped/tables.py writes them.
// Needs: A, B, Out, HAS_ADDRESSES.
enum Kind { BATCH, ROWS, COLUMNS, TERMS, KINDS };
enum Tensor { IN_A, IN_B, IN_C };
constexpr int STAGE = 16;

struct Span { int group, first, count; };
struct alignas(8) Job { int product, part; Span spans[KINDS]; };
struct alignas(8) Product { int first_group[KINDS], group_count[KINDS], first_block[3], part_stride; };
// An offset, and then a stride for each digit.
using Block = const long long*;
INLINE bool is_hole(Block block) { return *block == (long long)(1ull << 63); }

struct Arguments {
    ScalarBlock<Sum> scalar_block;
    const void* tensors[3];
    long long products_at, blocks_at, groups_at;
    int digits[KINDS], first_digit[KINDS], block_words, group_words;
    int input_count, scaling, is_conjugated[2], along_terms[2], lanes, unused;
    const char* table;

    INLINE Job job() const { return reinterpret_cast<const Job*>(table)[blockIdx.x]; }
    INLINE const Product& product(const Job& job) const {
        return reinterpret_cast<const Product*>(table + products_at)[job.product];
    }
    // Its size, and then its extents.
    INLINE const int* group(int number) const {
        return reinterpret_cast<const int*>(table + groups_at) + (long long)number * group_words;
    }
    INLINE int size(int number) const { return *group(number); }

    // `first` and `second` are groups of the tensor's two sides.
    INLINE Block block(const Job& job, Tensor tensor, int first, int second) const {
        const Product& own = product(job);
        const Kind slow = tensor == IN_B ? COLUMNS : ROWS, fast = tensor == IN_C ? COLUMNS : TERMS;
        const int place = (first - own.first_group[slow]) * own.group_count[fast] + second - own.first_group[fast];
        return reinterpret_cast<Block>(table + blocks_at) + (long long)(own.first_block[tensor] + place) * block_words;
    }
    INLINE Index stride(Block block, Kind kind, int digit) const {
        return digit < digits[kind] ? (Index)block[1 + first_digit[kind] + digit] : 0;
    }
    // Where a line of a group lies in a block.
    INLINE Index offset(Block block, Kind kind, int number, unsigned line) const {
        const int* const extents = group(number) + 1;
        Index sum = 0;
        int digit = 0;
#pragma unroll 1
        for (; digit + 1 < digits[kind]; digit++) {
            const unsigned extent = extents[digit], rest = line / extent;
            sum += (Index)(line - rest * extent) * (Index)block[1 + first_digit[kind] + digit];
            line = rest;
        }
        return sum + (Index)line * stride(block, kind, digit);
    }
    // The start of a block, at this line of the job's batch.
    template <class T> INLINE T* start(const Job& job, Tensor tensor, Block block, int batch = 0) const {
        T* const first = HAS_ADDRESSES ? static_cast<T* const*>(tensors[tensor])[*block] : (T*)tensors[tensor] + *block;
        const Span span = job.spans[BATCH];
        return digits[BATCH] ? first + offset(block, BATCH, span.group, span.first + batch) : first;
    }
    INLINE Out* result(const Job& job, Block block, int batch = 0) const {
        return start<Out>(job, IN_C, block, batch) + (long long)job.part * product(job).part_stride;
    }

    // Moves so many lines into a span whose groups are padded to multiples of UNIT.
    template <int UNIT> INLINE Span moved(Span span, int lines) const {
        span.first += lines, span.count -= lines;
        for (int padded; span.count > 0 && span.first >= (padded = (size(span.group) + UNIT - 1) / UNIT * UNIT); span.group++)
            span.first -= padded;
        return span;
    }
};

// What becomes of a sum on its way to the result.
struct Finishing {
    Scaling scaling;
    Scalars<Sum> scalars;

    INLINE Finishing(const Arguments& arguments) : scaling((Scaling)arguments.scaling), scalars(arguments.scalar_block.scalars) {
        if (scaling == FROM_DEVICE) scalars = scalars.resolved(scaling);
    }
    template <bool IS_SCALED = true> INLINE void write(Out& out, Sum value) const {
        out = scalars.finish(IS_SCALED ? scaling : UNSCALED, value, out);
    }
};
