// The kernels of an indexed step. core/indexed/nest.py explains rows, segments, entries and slots.
// A team of LANES threads takes a task. Several teams may share its entries, and then add their sums by shuffles.
// A long segment is cut where the entries' numbers are multiples of a run. Each part has a task, and `add_parts` follows.
// Needs: values.cuh, and what printing.py prints.

struct Job {
    At at;
    unsigned row, lane, sharer, begin, end;
    unsigned part;  // or NO_PART, if it writes the output
    bool writes;
};
constexpr unsigned NO_PART = ~0u, PIECE = LANES * REPEATS * WIDTH;

INLINE unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }

INLINE unsigned outer_of(const Arguments& arguments, unsigned entry) {
    if constexpr (HAS_INNER && HAS_ORDER) arguments.inner.take(entry);
    return HAS_ORDER ? arguments.positions(ORDER)[entry] : 0;
}

INLINE unsigned segment_of(const Arguments& arguments, unsigned entry) {
    return SCATTERS ? arguments.positions(ORDER + 2)[outer_of(arguments, entry)] : 0;
}

INLINE void find_ends(const Arguments& arguments, unsigned segment, unsigned& begin, unsigned& end) {
    begin = SCATTERS && segment ? arguments.positions(ORDER + 1)[segment - 1] * arguments.inner.extent : 0;
    end = SCATTERS ? arguments.positions(ORDER + 1)[segment] * arguments.inner.extent : arguments.entries;
}

INLINE Job own_job(const Arguments& arguments) {
    Job job = {};
    const unsigned long long team = (unsigned long long)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
    unsigned task = team >> arguments.sharer_bits;
    job.sharer = team & ((1 << arguments.sharer_bits) - 1), job.part = NO_PART;
    job.lane = threadIdx.x % LANES * WIDTH + (SUMS_LANES ? 0 : arguments.pieces.take(task) * PIECE);
    if constexpr (HAS_ROWS) place_row(arguments, job.at, job.row = arguments.rows.take(task));
    if (task >= arguments.tasks || (!SUMS_LANES && job.lane >= arguments.width)) return job;
    const unsigned run = 1 << arguments.run_bits, cut = task << arguments.run_bits;
    job.writes = true;
    if constexpr (KEEPS) {
        job.begin = cut, job.end = least(cut + run, arguments.entries);
        return job;
    }
    const bool is_part = task < arguments.parts;
    const unsigned segment = is_part ? segment_of(arguments, cut) : task - arguments.parts;
    place_segment(arguments, job.at, segment);
    find_ends(arguments, segment, job.begin, job.end);
    if (is_part != (job.end - job.begin >= run)) job.writes = false, job.end = job.begin;
    else if (is_part) job.part = task, job.begin = cut - job.begin < run ? job.begin : cut, job.end = least(job.end, cut + run);
    return job;
}

INLINE Sum of_lane(Sum value, unsigned distance) {
    unsigned words[(sizeof(Sum) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
    EACH(n, sizeof words / 4) words[n] = __shfl_sync(~0u, words[n], threadIdx.x % 32 ^ distance);
    return memcpy(&value, words, sizeof value), value;
}

// Adds a team's sums. At each exchange a thread gives half of its slots away, so many slots cost little more than one.
// It is left with `count` of them, from the slot `first` on.
template <unsigned COUNT, unsigned SPAN, unsigned ALL> INLINE void fold(Sum (&sums)[ALL], unsigned& first, int& count) {
    if constexpr (SPAN > 1) {
        constexpr unsigned HALF = (COUNT + 1) / 2;
        const bool is_upper = threadIdx.x & SPAN / 2;
        EACH(n, HALF) {
            const Sum lower = sums[n], upper = COUNT == 1 ? lower : n + HALF < COUNT ? sums[(n + HALF) % ALL] : nothing();
            sums[n] = add(is_upper ? upper : lower, of_lane(is_upper ? lower : upper, SPAN / 2));
        }
        first += is_upper * HALF, count = is_upper ? count - (int)HALF : count < (int)HALF ? count : HALF;
        fold<HALF, SPAN / 2>(sums, first, count);
    }
}

INLINE Sum* part_at(const Arguments& arguments, unsigned part, unsigned row) {
    const unsigned width = SUMS_LANES ? 1 : arguments.width;
    return static_cast<Sum*>(arguments.tensors[TENSORS - 1]) + ((unsigned long long)part * arguments.rows.extent + row) * SLOTS * width;
}

template <unsigned COUNT> INLINE void write(const Arguments& arguments, const At& at, unsigned slot, const Packed<Sum, COUNT>& values) {
    Output::Type* const start = static_cast<Output::Type*>(arguments.tensors[TENSORS - 2]) + Output::offset(arguments, at);
    auto& place = *reinterpret_cast<Packed<Output::Type, COUNT>*>(start + slot_offset(arguments, slot));
    Packed<Output::Type, COUNT> result = {};
    if constexpr (SCALING == ALPHA_AND_BETA) result = place;
    EACH(n, COUNT) result.at[n] = arguments.block.scalars.finish(SCALING, values.at[n], result.at[n]);
    place = result;
}

template <bool IS_PART, unsigned MOST, unsigned ALL>
INLINE void put_vectors(const Arguments& arguments, const Job& job, At at, const Sum (&sums)[KEPT_ELEMENTS][ALL], unsigned first, int count) {
    constexpr unsigned COUNT = SUMS_LANES ? 1 : WIDTH;
    EACH(slot, MOST) EACH(r, KEPT_ELEMENTS / COUNT) {
        const unsigned lane = at.modes[LANE] = SUMS_LANES ? 0 : job.lane + r * LANES * WIDTH;
        if ((int)slot >= count || (r > 0 && lane >= arguments.width)) continue;
        Packed<Sum, COUNT> values;
        EACH(n, COUNT) values.at[n] = sums[r * COUNT + n][slot];
        if constexpr (IS_PART) {
            const unsigned long long place = (unsigned long long)(first + slot) * (SUMS_LANES ? 1 : arguments.width) + lane;
            *reinterpret_cast<Packed<Sum, COUNT>*>(part_at(arguments, job.part, job.row) + place) = values;
        } else {
            write(arguments, at, first + slot, values);
        }
    }
}

// Every thread of a warp comes here together.
template <class Pass> INLINE void store(const Arguments& arguments, const Job& job, At at, Sum (&sums)[KEPT_ELEMENTS][Pass::SLOTS], bool writes) {
    constexpr unsigned OWN = SUMS_LANES ? (Pass::SLOTS + LANES - 1) / LANES : Pass::SLOTS;
    unsigned first = Pass::FIRST_SLOT;
    int count = Pass::SLOTS;
    if constexpr (SUMS_LANES) fold<Pass::SLOTS, LANES>(sums[0], first, count);
    if constexpr (!KEEPS && LANES < 32)
        for (unsigned distance = LANES; distance < LANES << arguments.sharer_bits; distance *= 2)
            EACH(n, KEPT_ELEMENTS) EACH(slot, OWN) sums[n][slot] = add(sums[n][slot], of_lane(sums[n][slot], distance));
    if (!writes) return;
    // Each branch has its own loop, so that it works its addresses out once.
    if (KEEPS || job.part == NO_PART) put_vectors<false, OWN>(arguments, job, at, sums, first, count);
    else put_vectors<true, OWN>(arguments, job, at, sums, first, count);
}

INLINE At located(const Arguments& arguments, At at, unsigned entry, unsigned outer) {
    place_entry(arguments, at, outer, HAS_ORDER && HAS_INNER ? arguments.inner.take(entry) : entry);
    return at;
}

template <class Pass> INLINE void add_entries(const Arguments& arguments, const Job& job, const At (&at)[BATCH], Batch& batch, Sums<Pass::SLOTS>& sums) {
    _Pragma("unroll 1") for (unsigned lane = job.lane; !SUMS_LANES || lane < arguments.width; lane += PIECE) {
        EACH(r, REPEATS) {
            batch.has_lanes[r] = r == 0 || lane + r * LANES * WIDTH < arguments.width;
            EACH(u, BATCH) batch.at[u][r] = at[u], place_lane(arguments, batch.at[u][r], lane + r * LANES * WIDTH);
        }
        asm volatile("" ::: "memory");  // What is read from shared memory must not move out of the loop.
        Pass::add_all(arguments, batch, sums);
        if (!SUMS_LANES) break;
    }
}

// The order is read two batches ahead and the positions one, so that a batch waits for memory once and not three times.
template <class Pass> INLINE void run_pass(const Arguments& arguments, const Job& job) {
    const unsigned step = 1 << arguments.sharer_bits, last = job.end - (job.end > 0);
    unsigned entry = job.begin + job.sharer, outers[BATCH];
    const auto ahead = [&](unsigned count) { return least(entry + count * step, last); };
    At next[BATCH];
    if (KEEPS || entry < job.end) {
        EACH(u, BATCH) outers[u] = outer_of(arguments, ahead(u));
        EACH(u, BATCH) next[u] = located(arguments, job.at, ahead(u), outers[u]), outers[u] = outer_of(arguments, ahead(BATCH + u));
    }
    Sums<Pass::SLOTS> sums = {};
    const unsigned end = KEEPS ? job.begin + (1 << arguments.run_bits) : job.end;
    _Pragma("unroll 1") for (; entry < end; entry += BATCH * step) {
        At at[BATCH];
        Batch batch;
        EACH(u, BATCH) {
            at[u] = next[u], batch.has_entry[u] = u == 0 || entry + u * step < job.end;
            next[u] = located(arguments, job.at, ahead(BATCH + u), outers[u]), outers[u] = outer_of(arguments, ahead(2 * BATCH + u));
        }
        if (!KEEPS || entry < job.end) add_entries<Pass>(arguments, job, at, batch, sums);
        if constexpr (KEEPS) {
            EACH(u, BATCH) store<Pass>(arguments, job, at[u], sums.at[u], entry + u * step < job.end);
            sums = {};
        }
    }
    if constexpr (!KEEPS) store<Pass>(arguments, job, job.at, sums.at[0], job.writes && job.sharer == 0);
}

template <class... Passes> INLINE void run_passes(const Arguments& arguments, const Job& job) { (run_pass<Passes>(arguments, job), ...); }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) indexed(const __grid_constant__ Arguments arguments) {
    await_predecessor();
    const Job job = own_job(arguments);
    stage_inputs(arguments);
    run_passes<ALL_PASSES>(arguments, job);
}

#if ADDS_PARTS
// Adds each group of a segment's parts into the first of them, or into the output once that is all of the segment.
extern "C" __global__ void __launch_bounds__(THREADS) add_parts(const __grid_constant__ Arguments arguments) {
    await_predecessor();
    unsigned part = blockIdx.x * THREADS + threadIdx.x, begin, end;
    const unsigned column = arguments.columns.take(part), row = arguments.rows.take(part);
    if (part >= arguments.parts) return;
    const unsigned bits = arguments.run_bits, run = 1 << bits, segment = segment_of(arguments, part << bits);
    find_ends(arguments, segment, begin, end);
    const unsigned first = (begin + run - 1) >> bits, after = (end + run - 1) >> bits;
    const unsigned spacing = 1 << arguments.spacing_bits, group = 1 << arguments.group_bits;
    if (end - begin < run || (part - first) % group || (spacing > 1 && after - first <= spacing)) return;

    const unsigned width = SUMS_LANES ? 1 : arguments.width, columns = arguments.columns.extent;
    Sum sums[PART_ELEMENTS] = {};
    _Pragma("unroll 8") for (unsigned other = part; other < least(after, part + group); other += spacing)
        EACH(n, PART_ELEMENTS) sums[n] = add(sums[n], part_at(arguments, other, row)[least(column + n * columns, SLOTS * width - 1)]);
    At at = {};
    place_row(arguments, at, row), place_segment(arguments, at, segment);
    EACH(n, PART_ELEMENTS) {
        const unsigned element = column + n * columns;
        if (element >= SLOTS * width) break;
        at.modes[LANE] = element % width;
        if (after - first <= group) write<1>(arguments, at, element / width, {{sums[n]}});
        else part_at(arguments, part, row)[element] = sums[n];
    }
}
#endif
