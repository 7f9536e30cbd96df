// Taking sums again in plain float32. Pieces cannot hold an infinity, and their scale brings overflow nearer. Either
// leaves a sum that is not finite. Masks and diverging runs make many such sums, so the whole warpgroup multiplies its
// tile again, as an ordinary kernel would. The loading warpgroup has gone on to the next tile, so the operands come
// from global memory, a chunk of terms at a time, through the memory of the result's strip.

// A warp takes the rows whose sums it holds. Of each 16 rows by 32 columns, a lane takes 4 by 4.
constexpr unsigned BLOCKS_OF_32 = (COLUMNS + 31) / 32;
using Four = Vector<float, 4>;
using PlainSums = Four[ROW_BLOCKS][BLOCKS_OF_32][4];
// Neighbouring lanes share their rows or their columns, which halves the time of their reads.
INLINE unsigned plain_row() { return (threadIdx.x % 2 + threadIdx.x % 32 / 16 * 2) * 4; }
INLINE unsigned plain_column() { return threadIdx.x % 16 / 2 * 4; }
INLINE unsigned warp_row() { return threadIdx.x % 128 / 32 * 16; }

// A chunk has a line for each term, whichever way the operand lies.
template <class Chunk, class T, class Element> INLINE void put_chunk(T* lines, Element element) {
    using W = Walk<Chunk>;
    EACH(n, W::COUNT) if (W::has(n)) {
        T* const first = lines + W::term(n) * Chunk::PITCH + W::own(n);
        Vector<T, W::RUN> run;
        EACH(e, W::RUN) run.at[e] = element(n, e);
        if constexpr (Chunk::TERMS_FIRST) EACH(e, W::RUN) first[e * Chunk::PITCH] = run.at[e];
        else *reinterpret_cast<Vector<T, W::RUN>*>(first) = run;
    }
}

INLINE void add_chunk(PlainSums& plain, const float* left, const Sum* right) {
    EACH(k, LeftChunk::TERMS) EACH(r, ROW_BLOCKS) {
        const Four x = *reinterpret_cast<const Four*>(left + k * LeftChunk::PITCH + 64 * r + warp_row() + plain_row());
        EACH(b, BLOCKS_OF_32) {
            const Four y = *reinterpret_cast<const Four*>(right + k * RightChunk::PITCH + (32 * b + plain_column()) / PARTS);
            EACH(i, 4) EACH(j, 4) plain[r][b][i].at[j] = fmaf(x.at[i], y.at[j], plain[r][b][i].at[j]);
        }
    }
}

INLINE float part_of(float x, unsigned) { return x; }
INLINE float part_of(Complex<float> z, unsigned part) { return part ? z.im : z.re; }

// The terms from `first` to `end`, with only the real or the imaginary `part` of the left operand.
INLINE void multiply_plainly(PlainSums& plain, float* memory, const Arguments& arguments, Corner corner, unsigned group,
                             unsigned first, unsigned end, unsigned part) {
    float* const left = memory;
    Sum* const right = reinterpret_cast<Sum*>(memory + LeftChunk::TERMS * LeftChunk::PITCH);
    Gathered<LeftChunk> from_left;
    Gathered<RightChunk> from_right;
    const auto fetch = [&](unsigned term) {
        from_left.fetch(arguments, {corner.batch, corner.own, term});
        from_right.fetch(arguments, {corner.batch, corner.term, term});
    };
    fetch(first);
    _Pragma("unroll 1") for (unsigned term = first; term < end; term += LeftChunk::TERMS) {
        meet(STORE_BARRIER + group, 128);
        put_chunk<LeftChunk>(left, [&](unsigned n, unsigned e) { return part_of(convert<Sum>(from_left.at(n, e)), part); });
        put_chunk<RightChunk>(right, [&](unsigned n, unsigned e) { return convert<Sum>(from_right.at(n, e)); });
        // The barrier keeps the compiler from putting these loads off, so they arrive during the arithmetic.
        if (term + LeftChunk::TERMS < end) fetch(term + LeftChunk::TERMS);
        meet(STORE_BARRIER + group, 128);
        add_chunk(plain, left, right);
    }
    meet(STORE_BARRIER + group, 128);
}

// One bit for each of a thread's sums.
using Marks = unsigned long long;
INLINE Marks mark(unsigned r, unsigned j, unsigned i) { return Marks{1} << (r * (COLUMNS / 8) + j) * 4 + i; }

// Passes the plain sums to the lanes that hold them, which add them to those that are marked.
INLINE void add_marked(Sums& sums, Marks marks, const PlainSums& plain, float* memory, bool is_imaginary) {
    // Each row's columns are shuffled, so that lanes read from different banks.
    const auto at = [&](unsigned row, unsigned column) { return memory + row * 32 + (column ^ row % 4 * 8); };
    EACH(r, ROW_BLOCKS) EACH(b, BLOCKS_OF_32) {
        EACH(i, 4) *reinterpret_cast<Four*>(at(warp_row() + plain_row() + i, plain_column())) = plain[r][b][i];
        meet_warp();
        EACH(block, 4) EACH(h, 2) if (const unsigned j = 4 * b + block; j < COLUMNS / 8) {
            auto pair = *reinterpret_cast<const Vector<float, 2>*>(at(lane_row(h), 8 * block + 2 * lane_quarter()));
            if (is_imaginary) pair = {{-pair.at[1], pair.at[0]}};
            EACH(i, 2) if (marks & mark(r, j, 2 * h + i)) sums[r][j][2 * h + i] += pair.at[i];
        }
        meet_warp();
    }
}

// Only the sums that are not finite change, so no result depends on other rows and columns.
// `corner.term` is the first column, and the tile's terms run from `first` to `end`.
INLINE void mend(Sums& sums, float* memory, const Arguments& arguments, Corner corner, unsigned group, unsigned first, unsigned end) {
    float probe = 0;
    EACH(r, ROW_BLOCKS) EACH(j, COLUMNS / 8) EACH(i, 4) probe += sums[r][j][i] * 0;
    if (!meet_and_ask(VOTE_BARRIER + group, 128, probe != 0)) return;
    Marks marks = 0;
    EACH(r, ROW_BLOCKS) EACH(j, COLUMNS / 8) EACH(i, 4)
        if (sums[r][j][i] * 0 != 0) marks |= mark(r, j, i), sums[r][j][i] = 0;
    // A real sum has subtotals. A complex one is two real sums, added once, since only that is symmetric in the operands.
    constexpr unsigned SUBTOTAL_TERMS = PARTS == 1 ? 512 : Left::ALL_TERMS;
    _Pragma("unroll 1") for (unsigned start = first; start < end; start += SUBTOTAL_TERMS)
        _Pragma("unroll 1") for (unsigned part = 0; part < PARTS; part++) {
            PlainSums plain = {};
            multiply_plainly(plain, memory, arguments, corner, group, start, least(end, start + SUBTOTAL_TERMS), part);
            add_marked(sums, marks, plain, memory, part);
        }
    // A warp may store its rows without waiting for the others, and its part of the strip is not the part it had here.
    meet(STORE_BARRIER + group, 128);
}
