// Picked products of 16-bit types on Hopper. One warpgroup copies rows into a ring of slots, and two multiply 64 rows each.
// Every tensor lies in vectors of eight elements, along its terms or else along its own mode.
// Needs: picked.cuh, hopper.cuh, SLOTS, LEFT_ALONG_TERMS, RIGHT_ALONG_TERMS.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// A strip is 64 lines of 128 bytes, swizzled as wgmma reads them. A line is 64 terms, or else one term of 64 rows or columns.
constexpr int DEPTH = 64, STRIP_BYTES = 64 * 128, RIGHT_STRIPS = (COLUMNS_IN_TILE + 63) / 64;
constexpr int RIGHT_OFFSET = 2 * STRIP_BYTES, SLOT_BYTES = RIGHT_OFFSET + RIGHT_STRIPS * STRIP_BYTES;
// The result leaves through 16 padded lines for each warp.
constexpr int PITCH = 144, STAGES_OFFSET = SLOTS * SLOT_BYTES, GATES_OFFSET = STAGES_OFFSET + 8 * 16 * PITCH;
constexpr int BLOCKS = COLUMNS_IN_TILE / 8;

struct Ring {
    unsigned char* memory;
    unsigned slot = 0, parity = 0;

    INLINE unsigned char* left() const { return memory + slot * SLOT_BYTES; }
    INLINE Gate& full(unsigned which) const { return reinterpret_cast<Gate*>(memory + GATES_OFFSET)[which]; }
    INLINE Gate& empty(unsigned which) const { return full(SLOTS + which); }
    INLINE void advance() { if (++slot == SLOTS) slot = 0, parity ^= 1; }
};

// A loading thread copies this vector of every sixteenth line.
INLINE int own_line(int n) { return threadIdx.x / 8 + 16 * n; }
INLINE int own_element() { return threadIdx.x % 8 * 8; }

// `line_start(n)` gives where the thread's n-th line begins. Whatever lies past the lines or the terms becomes zero.
template <bool ALONG_TERMS, int OWN, class Function> INLINE void copy_tile(unsigned char* tile, int own, int terms, Function line_start) {
    unsigned char* const first = tile + own_line(0) * 128 + (threadIdx.x ^ own_line(0)) % 8 * 16;
    if constexpr (ALONG_TERMS) {
        EACH(n, OWN / 16) copy_or_clear<16>(first + n * 16 * 128, line_start(n) + own_element(), own_line(n) < own && own_element() < terms);
    } else {
        EACH(n, DEPTH / 16) {
            const auto start = line_start(n) + own_element();
            EACH(strip, (OWN + 63) / 64) if (64 * strip + 64 <= OWN || 64 * strip + own_element() < OWN)
                copy_or_clear<16>(first + strip * STRIP_BYTES + n * 16 * 128, start + 64 * strip, own_line(n) < terms && 64 * strip + own_element() < own);
        }
    }
}

INLINE void load_tile(const Arguments& arguments, const Tile& tile, Ring& ring) {
    const Matrix &of_left = arguments.of_left, &of_right = arguments.of_right;
    const Left* const left = Arguments::first(arguments.left, of_left, tile) + (SCATTERS ? tile.first_row : 0);
    const Right* const right = Arguments::first(arguments.right, of_right, tile) + (Index)tile.first_column * of_right.own;
    const auto entry = [&](int done, int n) { return tile.first_term + min(done + own_line(n), tile.terms - 1); };
    Index rows[ROWS_IN_TILE / 16];
    unsigned outers[DEPTH / 16];
    if constexpr (!SCATTERS) EACH(n, ROWS_IN_TILE / 16) rows[n] = arguments.offset(of_left, tile.first_row + min(own_line(n), tile.rows - 1));
    else if (tile.terms) EACH(n, DEPTH / 16) outers[n] = arguments.outer_of(entry(0, n));
    _Pragma("unroll 1") for (int done = 0; done < tile.terms; done += DEPTH, ring.advance()) {
        unsigned next[DEPTH / 16];
        if constexpr (SCATTERS) EACH(n, DEPTH / 16) next[n] = arguments.outer_of(entry(done + DEPTH, n));
        ring.empty(ring.slot).await(ring.parity ^ 1);
        copy_tile<LEFT_ALONG_TERMS, ROWS_IN_TILE>(ring.left(), tile.rows, tile.terms - done, [&](int n) {
            if constexpr (SCATTERS) return left + arguments.offset(of_left, entry(done, n), outers[n]);
            else return left + (rows[n] + done);
        });
        copy_tile<RIGHT_ALONG_TERMS, COLUMNS_IN_TILE>(ring.left() + RIGHT_OFFSET, tile.columns, tile.terms - done, [&](int n) {
            if constexpr (SCATTERS) return right + arguments.offset(of_right, entry(done, n), outers[n]);
            else return right + (RIGHT_ALONG_TERMS ? (Index)own_line(n) * of_right.own + done : (Index)(done + own_line(n)) * of_right.other);
        });
        ring.full(ring.slot).arrive_after_copies();
        if constexpr (SCATTERS) EACH(n, DEPTH / 16) outers[n] = next[n];
    }
}

// Names the k-th 16 terms of the strips from this one on.
template <bool ALONG_TERMS> INLINE unsigned long long descriptor(const unsigned char* strip, int k) {
    const unsigned start = (shared_address(strip) & 0x3ffff) / 16 + (ALONG_TERMS ? 32 : 16 * 128) / 16 * k;
    return (start + ((ALONG_TERMS ? 16 : STRIP_BYTES) / 16 << 16)) | 1024ull / 16 << 32 | 1ull << 62;
}

INLINE void release(const Ring& ring, unsigned slot) {
    meet_warp();
    if (threadIdx.x % 32 == 0) ring.empty(slot).arrive();
}

INLINE void multiply(float (&sums)[BLOCKS][4], Ring& ring, unsigned group, int terms) {
    unsigned previous = 0;
    _Pragma("unroll 1") for (int done = 0; done < terms; done += DEPTH, ring.advance()) {
        ring.full(ring.slot).await(ring.parity);
        publish_shared();
        begin_products();
        EACH(k, DEPTH / 16)
            start_product<!LEFT_ALONG_TERMS, !RIGHT_ALONG_TERMS>(sums, descriptor<LEFT_ALONG_TERMS>(ring.left() + group * STRIP_BYTES, k),
                                                                 descriptor<RIGHT_ALONG_TERMS>(ring.left() + RIGHT_OFFSET, k), true);
        commit_products();
        await_products<1>();
        if (done) release(ring, previous);
        previous = ring.slot;
    }
    await_products<0>();
    EACH(j, BLOCKS) EACH(i, 4) pin(sums[j][i]);
    if (terms) release(ring, previous);
}

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector { T at[COUNT]; };

// Lane 4g + t holds, of each 16 x 8 block, columns 2t and 2t + 1 of rows g and g + 8.
INLINE void store(const Arguments& arguments, const Tile& tile, float (&sums)[BLOCKS][4], unsigned char* stage, int first_row) {
    const int lane = threadIdx.x % 32;
    const bool is_part = SCATTERS && tile.part >= 0;
    if constexpr (sizeof(Out) == 2 && SCALING != ALPHA_AND_BETA) if (!is_part) {
        const float alpha = SCALING == ALPHA ? arguments.block.scalars.alpha : 1;
        Out* rows[4];
        EACH(n, 4) rows[n] = arguments.out_row(tile, min(first_row + lane / 8 + 4 * n, tile.rows - 1)) + lane % 8 * 8;
        EACH(strip, RIGHT_STRIPS) {
            EACH(j, 8) EACH(h, 2) if (8 * strip + j < BLOCKS) {
                const float* const pair = sums[(8 * strip + j) % BLOCKS] + 2 * h;
                *reinterpret_cast<unsigned*>(stage + (lane / 4 + 8 * h) * PITCH + 16 * j + lane % 4 * 4) = rounded_pair(alpha * pair[0], alpha * pair[1], Factor{});
            }
            meet_warp();
            EACH(n, 4) {
                const auto vector = *reinterpret_cast<const Vector<unsigned, 4>*>(stage + (lane / 8 + 4 * n) * PITCH + lane % 8 * 16);
                if (first_row + lane / 8 + 4 * n < tile.rows && 64 * strip + lane % 8 * 8 < tile.columns) store_16_bytes(rows[n] + 64 * strip, vector.at);
            }
            meet_warp();
        }
        return;
    }
    EACH(h, 2) if (const int row = first_row + lane / 4 + 8 * h; row < tile.rows) {
        Out* const out = arguments.out_row(tile, row) + lane % 4 * 2;
        Sum* const part = arguments.part_row(tile, row) + lane % 4 * 2;
        EACH(j, BLOCKS) if (8 * j < tile.columns) {
            if (is_part) {
                *reinterpret_cast<Vector<Sum, 2>*>(part + 8 * j) = {{sums[j][2 * h], sums[j][2 * h + 1]}};
            } else if constexpr (sizeof(Out) != 2 || SCALING == ALPHA_AND_BETA) {
                Vector<Out, 2>&place = *reinterpret_cast<Vector<Out, 2>*>(out + 8 * j), pair = {};
                if constexpr (SCALING == ALPHA_AND_BETA) pair = place;
                EACH(i, 2) arguments.write(pair.at[i], sums[j][2 * h + i]);
                place = pair;
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(384, 1) picked(const __grid_constant__ Arguments arguments) {
    // A swizzle repeats every 1,024 bytes of address.
    Ring ring = {shared_memory + (-shared_address(shared_memory) & 1023)};
    if (threadIdx.x < SLOTS) ring.full(threadIdx.x).prepare(128), ring.empty(threadIdx.x).prepare(8), publish_shared();
    __syncthreads();
    await_predecessor();
    const unsigned warpgroup = same_in_warp(threadIdx.x / 128);
    if (warpgroup == 0) {
        keep_registers<88>();
        for (unsigned number = blockIdx.x; number < arguments.tiles; number += gridDim.x)
            if (const Tile tile = arguments.tile(number); tile.rows > 0) load_tile(arguments, tile, ring);
        finish_copies();
    } else {
        take_registers<208>();
        const unsigned warp = threadIdx.x / 32 - 4;
        for (unsigned number = blockIdx.x; number < arguments.tiles; number += gridDim.x) {
            const Tile tile = arguments.tile(number);
            if (same_in_warp(tile.rows <= 0)) continue;
            float sums[BLOCKS][4] = {};
            multiply(sums, ring, warpgroup - 1, same_in_warp(tile.terms));
            store(arguments, tile, sums, ring.memory + STAGES_OFFSET + warp * 16 * PITCH, 16 * warp);
        }
    }
}
