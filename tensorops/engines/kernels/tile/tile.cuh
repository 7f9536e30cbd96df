// A contraction, or several fused, one box of the index space at a time.
//
// A job computes one box of the result, or one of SPLITS shares of that box's sum. It takes one round for each
// box of the summed modes. A block does one job, or many if it is persistent, and fetches DEPTH - 1 rounds ahead.
// The last stage leaves PARTS partial results in shared memory, which are reduced in order as they are stored.
// config.py prints what this file needs: Inputs (the movers), EarlyStages, Last, Out, locate and the constants.
struct Cursor {
    unsigned job = blockIdx.x, round = 0;

    INLINE unsigned rounds() const {
        return SUM_BOXES % SPLITS == 0 ? SUM_BOXES / SPLITS : (SUM_BOXES - job % SPLITS + SPLITS - 1) / SPLITS;
    }
    INLINE Box box() const {
        Box box = locate(job / SPLITS, round * SPLITS + job % SPLITS);
        box.origin[TENSORS - 1] += (Index)(job % SPLITS) * SPLIT_STRIDE;
        return box;
    }
    INLINE void advance() {
        if (++round < rounds()) return;
        round = 0;
        job += gridDim.x;
    }
};

// An input that fits one box is resident: it is fetched once.
template <bool RESIDENT, class... M> INLINE void fetch(List<M...>, const Arguments& arguments, const Box& box, int slot) {
    ((M::RESIDENT == RESIDENT ? fetch_box<M>(arguments, box, place<typename M::Value>(slot)) : void()), ...);
}

INLINE void fetch_next(const Arguments& arguments, Cursor& ahead, int slot) {
    if (ahead.job < JOBS) {
        fetch<false>(Inputs{}, arguments, ahead.box(), slot);
        ahead.advance();
    }
    commit_copies();
}

template <class S> INLINE void run_stage(int slot) {
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < S::ITEMS; item += THREADS) {
        typename S::Sums sums;
        sums.add(item, slot);
        sums.write(item);
        if (S::ITEMS <= THREADS) break;
    }
    __syncthreads();
}

template <class... S> INLINE void run_stages(List<S...>, int slot) { (run_stage<S>(slot), ...); }

// Where registers allow, a long sum is taken as a sum of subtotals, which rounds several times less.
template <class Sums> INLINE void absorb(Sums& total, Sums& subtotal) {
    if constexpr (HAS_SUBTOTALS) total.absorb(subtotal);
}

template <int COUNT> INLINE Vector<Sum, Out::VECTOR> reduce_parts(const Sum* first) {
    if constexpr (COUNT == 1) {
        return read_vector<Out::VECTOR>(first);
    } else {
        constexpr int GROUP = COUNT > 8 ? 8 : 1, REST = COUNT % GROUP;
        auto sums = reduce_parts<(REST ? REST : GROUP)>(first);
#pragma unroll(GROUP > 1 ? 1 : 8)
        for (int part = REST ? REST : GROUP; part < COUNT; part += GROUP) {
            const auto more = reduce_parts<GROUP>(first + part * PART_STRIDE);
#pragma unroll
            for (int j = 0; j < Out::VECTOR; j++) sums.at[j] = apply<REDUCE>(sums.at[j], more.at[j]);
        }
        return sums;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
tile(const __grid_constant__ Arguments arguments) {
    Cursor ahead;
    await_predecessor();
    fetch<true>(Inputs{}, arguments, ahead.box(), 0);
#pragma unroll 1
    for (int slot = 0; slot < DEPTH - 1; slot++) fetch_next(arguments, ahead, slot);

    int slot = 0;
#pragma unroll 1
    for (Cursor now; now.job < JOBS; now.job += gridDim.x) {
        Last::Sums sums, earlier;
#pragma unroll 1
        for (unsigned round = 0; round < now.rounds(); round++) {
            if constexpr (DEPTH == 1) {
                if (round > 0) __syncthreads();
                fetch_next(arguments, ahead, 0);
            }
            await_copies<(DEPTH > 1 ? DEPTH - 2 : 0)>();
            __syncthreads();  // This round's data is here, and every thread has finished with the last round's.
            if constexpr (DEPTH > 1) fetch_next(arguments, ahead, slot ? slot - 1 : DEPTH - 1);
            run_stages(EarlyStages{}, slot);
            if constexpr (SUM_BOXES == 1) run_stage<Last>(slot);
            else if (threadIdx.x < Last::ITEMS) sums.add(threadIdx.x, slot);
            if ((round + 1) % ROUNDS_PER_SUBTOTAL == 0) absorb(earlier, sums);
            slot = slot + 1 == DEPTH ? 0 : slot + 1;
        }
        if constexpr (SUM_BOXES > 1) {
            absorb(sums, earlier);
            if (threadIdx.x < Last::ITEMS) sums.write(threadIdx.x);
            __syncthreads();
        }
        if (!IS_PERSISTENT || now.job + gridDim.x >= JOBS) admit_successor();
        store_box<Out, 1>(arguments, now.box(), [](unsigned pass) {
            return reduce_parts<PARTS>(place<Last::C>(0) + Out::far(threadIdx.x, pass, 0));
        });
        if constexpr (!IS_PERSISTENT) break;
    }
}
