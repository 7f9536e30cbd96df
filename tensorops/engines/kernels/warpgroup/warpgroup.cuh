// The kernels. `product` has one warpgroup that loads and one or two that multiply, and its blocks stay for many tiles.
// `pack` may run before it, and `add_splits` after it.

constexpr unsigned STEPS = Left::STEPS, ROW_TILES = Left::OWN_TILES, COLUMN_TILES = Right::OWN_TILES, MATRIX_TILES = ROW_TILES * COLUMN_TILES;
constexpr unsigned TILES = MATRIX_TILES * BATCH * SPLITS, SPLIT_STEPS = (STEPS + SPLITS - 1) / SPLITS;

struct Tile {
    unsigned batch, row, column, split, first_step, steps;

    // Tiles that run together form a band of a few rows, and so share their operands in the cache.
    INLINE explicit Tile(unsigned number) {
        split = number / (MATRIX_TILES * BATCH);
        batch = BATCH_FIRST ? number % BATCH : number / MATRIX_TILES % BATCH;
        const unsigned place = (BATCH_FIRST ? number / BATCH : number) % MATRIX_TILES;
        const unsigned top = place / (BAND * COLUMN_TILES) * BAND, within = place % (BAND * COLUMN_TILES);
        constexpr unsigned LAST = ROW_TILES % BAND ? ROW_TILES % BAND : BAND;
        const bool is_last = LAST != BAND && top + LAST == ROW_TILES;
        row = (top + (is_last ? within % LAST : within % BAND)) * Left::OWN;
        column = (is_last ? within / LAST : within / BAND) * Right::OWN;
        first_step = split * SPLIT_STEPS;
        steps = SPLITS == 1 ? STEPS : least(SPLIT_STEPS, STEPS - first_step);
    }
};

constexpr unsigned ARRIVALS = 128 * ANY<COPIED> + 128 * ANY<GATHERED> + ANY_IN_BULK;

template <class Side> INLINE void map_operand(const Arguments& arguments, unsigned char* draft) {
    if constexpr (LOADER<Side> == MAPPED) make_map<Side>(map_of<Side>(arguments), draft, Side::First::start(arguments));
}

// The steps of a second product have no left operand. Their threads arrive all the same, as the gate counts on them.
template <class A, class B, bool HAS_LEFT> INLINE void fill_slot(const Arguments& arguments, Ring& ring, Corner left, Corner right) {
    constexpr bool GATHERS_LEFT = HAS_LEFT && LOADER<A> == GATHERED;
    Gathered<A> from_left;
    Gathered<B> from_right;
    if constexpr (GATHERS_LEFT) from_left.fetch(arguments, left);
    if constexpr (LOADER<B> == GATHERED) from_right.fetch(arguments, right);
    ring.empty(ring.slot).await(ring.parity ^ 1);
    Gate& full = ring.full(ring.slot);
    if (ANY_IN_BULK && threadIdx.x == 0) full.arrive_expecting(HAS_LEFT * IN_BULK<A> * A::BYTES + IN_BULK<B> * B::BYTES);
    if constexpr (HAS_LEFT) start_loading<A>(ring.left(), arguments, left, full);
    start_loading<B>(ring.right(), arguments, right, full);
    if constexpr (ANY<COPIED>) full.arrive_after_copies();
    if constexpr (GATHERS_LEFT) put<A>(ring.left(), from_left);
    if constexpr (LOADER<B> == GATHERED) put<B>(ring.right(), from_right);
    if constexpr (ANY<GATHERED>) publish_shared(), full.arrive();
    ring.advance();
}

template <class A, class B, class C> INLINE void load_tiles(const Arguments& arguments, Ring ring) {
    if (threadIdx.x < 32) {
        map_operand<A>(arguments, ring.memory + DRAFTS_OFFSET);
        map_operand<B>(arguments, ring.memory + DRAFTS_OFFSET + 128);
        if constexpr (HAS_ONWARD) map_operand<C>(arguments, ring.memory + DRAFTS_OFFSET + 256);
    }
    if (ARRIVALS == 1 && threadIdx.x > 0) return;
    for (unsigned number = blockIdx.x; number < TILES; number += gridDim.x) {
        const Tile tile(number);
        _Pragma("unroll 1") for (unsigned step = tile.first_step; step < tile.first_step + tile.steps; step++)
            fill_slot<A, B, true>(arguments, ring, {tile.batch, tile.row, step * A::TERMS}, {tile.batch, tile.column, step * A::TERMS});
        if constexpr (HAS_ONWARD)
            _Pragma("unroll 1") for (unsigned step = 0; step < C::OWN_TILES * C::STEPS; step++)
                fill_slot<A, C, false>(arguments, ring, {}, {tile.batch, step / C::STEPS * C::OWN, step % C::STEPS * C::TERMS});
    }
    if constexpr (ANY<COPIED>) finish_copies();
}

template <class Totals> INLINE void multiply_tiles(const Arguments& arguments, Ring ring, unsigned group) {
    constexpr bool TAKES_TURNS = METHOD == AS_PIECES && GROUPS == 2;
    if (TAKES_TURNS && group == 1) pass(TURN_BARRIER, 256);
    for (unsigned number = blockIdx.x; number < TILES; number += gridDim.x) {
        const Tile tile(number);
        const Corner corner = {tile.batch, tile.row + group * ROW_BLOCKS * 64, tile.column};
        if constexpr (SPLITS == 1) announce_factors(arguments, corner);
        Staged* const strip = reinterpret_cast<Staged*>(ring.memory + STRIPS_OFFSET + group * Result::BYTES);
        Totals sums = {};
        if constexpr (METHOD == AS_HALVES) multiply_halves(sums, ring, group, tile.steps);
        if constexpr (METHOD == AS_DOUBLES) multiply_doubles(sums, ring, group, tile.steps);
        if constexpr (METHOD == AS_PIECES) {
            multiply_pieces(sums, ring, group, tile.steps);
            const unsigned first = tile.first_step * Left::TERMS, end = least(first + tile.steps * Left::TERMS, Left::ALL_TERMS);
            mend(sums, reinterpret_cast<float*>(strip), arguments, corner, group, first, end);
        }
        if constexpr (HAS_ONWARD) store_onward(sums, ring, strip, arguments, corner, group);
        else if constexpr (SPLITS > 1) store_partly(sums, arguments, corner, tile.split);
        else store(sums, strip, arguments, corner, group);
    }
    if (TAKES_TURNS && group == 0) meet(TURN_BARRIER, 256);
}

extern "C" __global__ void __launch_bounds__(128 * (1 + GROUPS), 3 - GROUPS) product(const __grid_constant__ Arguments arguments) {
    // A swizzle repeats every 1,024 bytes of address.
    const Ring ring = {shared_memory + (-shared_address(shared_memory) & 1023)};
    if (threadIdx.x < SLOTS) {
        ring.full(threadIdx.x).prepare(ARRIVALS), ring.empty(threadIdx.x).prepare((METHOD == AS_HALVES ? 4 : 128) * GROUPS);
        publish_shared();
    }
    __syncthreads();
    await_predecessor();
    const unsigned warpgroup = same_in_warp(threadIdx.x / 128);
    if (warpgroup == 0) {
        if constexpr (LOADING_REGISTERS < MULTIPLYING_REGISTERS) keep_registers<LOADING_REGISTERS>();
        load_tiles<Left, Right, Onward>(arguments, ring);
    } else {
        if constexpr (LOADING_REGISTERS < MULTIPLYING_REGISTERS) take_registers<MULTIPLYING_REGISTERS>();
        multiply_tiles<FirstSums>(arguments, ring, GROUPS == 1 ? 0 : warpgroup - 1);
    }
}

template <class Side> constexpr unsigned PACKED_SLOTS = Side::LOADER == PACKED ? Side::MATRICES * Side::OWN_TILES * Side::STEPS : 0;

// Blocks that run together read neighbouring memory.
template <class Side> INLINE void pack_slot(const Arguments& arguments, unsigned number) {
    if constexpr (Side::LOADER == PACKED) {
        constexpr unsigned PER_MATRIX = Side::OWN_TILES * Side::STEPS;
        const unsigned place = Side::BATCH_FIRST ? number / Side::MATRICES : number % PER_MATRIX;
        const Corner corner = {Side::BATCH_FIRST ? number % Side::MATRICES : number / PER_MATRIX,
                               (Side::TERMS_FIRST ? place / Side::STEPS : place % Side::OWN_TILES) * Side::OWN,
                               (Side::TERMS_FIRST ? place % Side::STEPS : place / Side::OWN_TILES) * Side::TERMS};
        Gathered<Side> share;
        share.fetch(arguments, corner);
        put<Side>(packed<Side>(arguments, corner), share);
    }
}

#if PACKS
extern "C" __global__ void __launch_bounds__(128) pack(const __grid_constant__ Arguments arguments) {
    await_predecessor();
    constexpr unsigned BOTH = PACKED_SLOTS<Left> + PACKED_SLOTS<Right>;
    if (blockIdx.x < PACKED_SLOTS<Left>) pack_slot<Left>(arguments, blockIdx.x);
    else if (!HAS_ONWARD || blockIdx.x < BOTH) pack_slot<Right>(arguments, blockIdx.x - PACKED_SLOTS<Left>);
    else pack_slot<Onward>(arguments, blockIdx.x - BOTH);
}
#endif

#if ADDS_SPLITS
extern "C" __global__ void __launch_bounds__(128) add_splits(const __grid_constant__ Arguments arguments) {
    await_predecessor();
    const unsigned number = blockIdx.x * 128 + threadIdx.x;
    if (number >= RESULT_SIZE) return;
    Sum total = partial_sums(arguments, 0)[number];
    _Pragma("unroll 16") for (unsigned split = 1; split < SPLITS; split++) total = apply<ADD>(total, partial_sums(arguments, split)[number]);
    const Corner at = {number / Result::ALL_TERMS / Result::ALL_OWN, number / Result::ALL_TERMS % Result::ALL_OWN, number % Result::ALL_TERMS};
    using Tensor = Result::First;
    Out& destination = Tensor::start(arguments)[Tensor::batch(at.batch) + Tensor::own(at.own) + Tensor::term(at.term)];
    Scaling scaling = SCALING;
    const Scalars<Sum> scalars = arguments.block.scalars.resolved(scaling);
    destination = scalars.finish(scaling, times_elements(total, Result::Tensors{}, arguments, at), destination);
}
#endif
