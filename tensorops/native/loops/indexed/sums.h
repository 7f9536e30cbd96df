// The jobs of an indexed step, in the type T. TOTAL is a wider one, and T_BYTES is defined only if T is real.
#define OWN(name) JOINED(JOINED(indexed_, name), TYPE_NAME)

typedef struct {
    Terms terms;
    T factors[LOCATED];
} OWN(Batch);

// Adds up each stretch of a batch's terms: into a row, or into one number if the lanes are summed.
typedef void OWN(Adder)(const Walker *walker, const OWN(Batch) *batch, const Stretches *stretches);

INLINE T OWN(read)(const Addressed *input, uintptr_t address) {
    return input->is_conjugated ? CONJUGATED(*(const T *)address) : *(const T *)address;
}

// Multiplies the inputs that lack the lane.
static void OWN(find_factors)(const Indexed *step, OWN(Batch) *batch, Word count) {
    if (step->lane_input_count == step->input_count)
        for (Word n = 0; n < count; n++) batch->factors[n] = 1;
    for (Word t = step->lane_input_count; t < step->input_count; t++)
        for (Word n = 0; n < count; n++) {
            const T value = OWN(read)(&step->inputs[t], batch->terms.at[t][n]);
            batch->factors[n] = t == step->lane_input_count ? value : batch->factors[n] * value;
        }
}

static void OWN(add_any)(const Walker *walker, const OWN(Batch) *batch, const Stretches *stretches) {
    const Indexed *step = walker->step;
    for (Word s = 0; s < stretches->count; s++)
        for (Word lane = 0; lane < walker->width; lane++) {
            T sum = 0;
            for (Word n = stretches->bounds[s]; n < stretches->bounds[s + 1]; n++) {
                T product = batch->factors[n];
                for (Word t = 0; t < step->lane_input_count; t++)
                    product *= OWN(read)(&step->inputs[t], batch->terms.at[t][n] + (uintptr_t)(lane * step->inputs[t].lane_stride));
                sum += product;
            }
            T *const place = (T *)stretches->sums[s] + (step->sums_lanes ? 0 : lane);
            *place = stretches->adds || (step->sums_lanes && lane) ? *place + sum : sum;
        }
}

static void OWN(add_factors)(const Walker *walker, const OWN(Batch) *batch, const Stretches *stretches) {
    for (Word s = 0; s < stretches->count; s++) {
        T *const place = (T *)stretches->sums[s], sum = stretches->adds ? *place : 0;
        for (Word n = stretches->bounds[s]; n < stretches->bounds[s + 1]; n++) sum += batch->factors[n];
        *place = sum;
    }
    (void)walker;
}

#ifdef T_BYTES
typedef VECTOR_OF(T, VECTOR_BYTES) OWN(Vector);

// Adds so many vectors of each term's rows, of which the last has `bytes`. Where lanes are summed, they go to `total`.
INLINE void OWN(add_tile)(const OWN(Batch) *batch, Word first, Word end, Word offset, char *sums, bool adds,
                          OWN(Vector) *total, const int rows, const int vectors, Word bytes) {
    const Part part = part_of(bytes);
    OWN(Vector) tile[8];
    UNROLLED for (int v = 0; v < vectors; v++) tile[v] = (OWN(Vector)){0};
    for (Word n = first; n < end; n++) {
        const T factor = batch->factors[n];
        UNROLLED for (int t = 0; t < rows; t++)
            UNROLLED for (int ahead = 0; ahead < vectors * VECTOR_BYTES; ahead += LINE_BYTES)
                __builtin_prefetch((const char *)(batch->terms.at[t][n + ENTRIES_AHEAD] + (uintptr_t)(offset + ahead)));
        UNROLLED for (int v = 0; v < vectors; v++) {
            OWN(Vector) product;
            UNROLLED for (int t = 0; t < rows; t++) {
                const char *const source = (const char *)batch->terms.at[t][n] + offset + v * VECTOR_BYTES;
                const OWN(Vector) value = (OWN(Vector))(bytes < VECTOR_BYTES ? load_part(source, part, T_BYTES) : load(source));
                product = t ? product * value : value;
            }
            tile[v] += factor * product;
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) {
        if (total) {  // An infinite factor has turned the zeros beyond a short vector into NaN.
            *total += bytes < VECTOR_BYTES ? (OWN(Vector))((Bytes)tile[v] & first_bytes(bytes)) : tile[v];
            continue;
        }
        char *const target = sums + offset + v * VECTOR_BYTES;
        if (adds) tile[v] += (OWN(Vector))load_part(target, part, T_BYTES);
        store_part(target, (Bytes)tile[v], part, T_BYTES);
    }
}

INLINE void OWN(add_rows)(const OWN(Batch) *batch, Word first, Word end, Word bytes, T *sums, bool adds, const int rows,
                          const bool sums_lanes) {
    OWN(Vector) total = {0};
    Word offset = 0;
#define ADD_TILE(vectors, last_bytes) \
    OWN(add_tile)(batch, first, end, offset, (char *)sums, adds, sums_lanes ? &total : NULL, rows, vectors, last_bytes), \
    offset += vectors * VECTOR_BYTES
    while (offset + 8 * VECTOR_BYTES <= bytes) ADD_TILE(8, VECTOR_BYTES);
    if (offset + 4 * VECTOR_BYTES <= bytes) ADD_TILE(4, VECTOR_BYTES);
    if (offset + 2 * VECTOR_BYTES <= bytes) ADD_TILE(2, VECTOR_BYTES);
    if (offset + VECTOR_BYTES <= bytes) ADD_TILE(1, VECTOR_BYTES);
    if (offset < bytes) ADD_TILE(1, (bytes - offset) % VECTOR_BYTES);
#undef ADD_TILE
    if (!sums_lanes) return;
#define LANES JOINED(LANES_OF_, T_BYTES)
#define PARTNER(lane, distance) (((lane) ^ distance) % LANES)
#define FOLD(distance) if (distance < LANES) total += SHUFFLED(total, total, LANES, PARTNER, distance)
    FOLD(8);
    FOLD(4);
    FOLD(2);
    FOLD(1);
#undef FOLD
#undef PARTNER
#undef LANES
    *sums = adds ? *sums + total[0] : total[0];
}

#define ADDER(name, rows, sums_lanes)                                                                              \
    static void OWN(name)(const Walker *walker, const OWN(Batch) *batch, const Stretches *all) {                   \
        for (Word s = 0, count = all->count, bytes = walker->width * T_BYTES, adds = all->adds; s < count; s++)    \
            OWN(add_rows)(batch, all->bounds[s], all->bounds[s + 1], bytes, (T *)all->sums[s], adds, rows, sums_lanes); \
    }
ADDER(keep_1, 1, false) ADDER(keep_2, 2, false) ADDER(keep_3, 3, false)
ADDER(sum_1, 1, true) ADDER(sum_2, 2, true) ADDER(sum_3, 3, true)
#undef ADDER
#endif

static OWN(Adder) *OWN(adder_for)(const Indexed *step) {
    const Word rows = step->lane_input_count;
    if (!rows && step->width == 1) return OWN(add_factors);
#ifdef T_BYTES
    static OWN(Adder) *const in_vectors[2][3] = {{OWN(keep_1), OWN(keep_2), OWN(keep_3)}, {OWN(sum_1), OWN(sum_2), OWN(sum_3)}};
    bool are_dense = rows >= 1 && rows <= 3;
    for (Word t = 0; t < rows; t++) are_dense &= step->inputs[t].lane_stride == T_BYTES;
    if (are_dense) return in_vectors[step->sums_lanes][rows - 1];
#endif
    return OWN(add_any);
}

typedef struct {
    Walker walker;
    OWN(Adder) *add;
    const T *scalars;
    Word kept;  // elements of a slot's result
    bool is_direct;
    T *row;
    TOTAL *totals;  // of each slot, for a segment that is longer than a batch
    OWN(Batch) located, unrolled;
} OWN(Job);

INLINE void OWN(add_one)(const OWN(Job) *job, const OWN(Batch) *batch, Word first, Word end, T *sums, bool adds) {
    job->add(&job->walker, batch, &(Stretches){1, (Word[]){first, end}, (uintptr_t[]){(uintptr_t)sums}, adds});
}

// Adds a slot's terms at these of the located entries.
static void OWN(add_slot)(OWN(Job) *job, const Word *slot, Word first, Word end, T *sums) {
    const Indexed *step = job->walker.step;
    const Word inputs = step->input_count, term_count = slot[1];
    Word count = 0;
    bool adds = false;
    for (Word term = 0; term < term_count && first < end; term++) {
        for (Word t = 0; t < inputs; t++) {
            const uintptr_t offset = (uintptr_t)slot[2 + term * inputs + t], *restrict from = job->located.terms.at[t] + first;
            uintptr_t *restrict to = job->unrolled.terms.at[t] + count;
            for (Word n = 0; n < end - first; n++) to[n] = from[n] + offset;
        }
        count += end - first;
        if (count + end - first <= LOCATED && term + 1 < term_count) continue;
        OWN(find_factors)(step, &job->unrolled, count);
        OWN(add_one)(job, &job->unrolled, 0, count, sums, adds);
        count = 0, adds = true;
    }
    if (!adds) memset(sums, 0, (size_t)job->kept * sizeof(T));
}

static void OWN(write_row)(const OWN(Job) *job, uintptr_t out) {
    const Indexed *step = job->walker.step;
    for (Word lane = 0; lane < job->kept; lane++) {
        T *const place = (T *)(out + (uintptr_t)(lane * step->out.lane_stride));
        const T value = step->scaling == UNSCALED ? job->row[lane] : job->scalars[0] * job->row[lane];
        *place = step->scaling == ALPHA_AND_BETA ? value + job->scalars[1] * *place : value;
    }
}

// The located entries from `first` to `end` are all of a segment, or one of its parts.
static void OWN(add_part)(OWN(Job) *job, uintptr_t start, Word first, Word end, bool is_first, bool is_last) {
    const Indexed *step = job->walker.step;
    const bool is_whole = is_first && is_last, is_direct = is_whole && job->is_direct;
    const Word *slot = step->slots;
    for (Word number = 0; number < step->slot_count || !number; number++) {
        const uintptr_t out = step->slot_count ? start + (uintptr_t)slot[0] : start;
        T *const sums = is_direct ? (T *)out : job->row;
        if (step->slot_count) OWN(add_slot)(job, slot, first, end, sums), slot += 2 + slot[1] * step->input_count;
        else OWN(add_one)(job, &job->located, first, end, sums, false);
        if (is_direct) continue;
        TOTAL *const totals = job->totals + number * job->kept;
        for (Word lane = 0; !is_whole && lane < job->kept; lane++)
            sums[lane] = (T)(totals[lane] = is_first ? sums[lane] : totals[lane] + sums[lane]);
        if (is_last) OWN(write_row)(job, out);
    }
}

static void OWN(take_batch)(OWN(Job) *job, Word first, Word count) {
    locate(&job->walker, first, count, &job->located.terms);
    if (!job->walker.step->slot_count) OWN(find_factors)(job->walker.step, &job->located, count);
}

// A batch holds whole segments, or a part of one that counts from its start. So no bit depends on the jobs.
static void OWN(run)(const Call *call, Word number, char *scratch) {
    OWN(Job) job = {.walker = begin_job(call, number)};
    Walker *const walker = &job.walker;
    const Indexed *step = walker->step;
    T scalars[2] = {1, 0};
    if (step->scaling) memcpy(scalars, call->scalars, sizeof scalars);
    job.add = OWN(adder_for)(step), job.scalars = scalars, job.kept = step->sums_lanes ? 1 : walker->width;
    job.is_direct = step->scaling == UNSCALED && (job.kept == 1 || step->out.lane_stride == sizeof(T));
    job.totals = (TOTAL *)scratch, job.row = (T *)(job.totals + (step->slot_count + 1) * job.kept);
    for (Word count; walker->segment < walker->end_segment; walker->segment += count) {
        Word bounds[LOCATED + 1];
        uintptr_t outs[LOCATED];
        const Word start = start_of(walker, walker->segment);
        count = find_segments(walker, bounds, outs);
        if (bounds[1] > LOCATED) {
            for (Word first = 0; first < bounds[1]; first += LOCATED) {
                const Word size = least(LOCATED, bounds[1] - first);
                OWN(take_batch)(&job, start + first, size);
                OWN(add_part)(&job, outs[0], 0, size, first == 0, first + size == bounds[1]);
            }
            continue;
        }
        OWN(take_batch)(&job, start, bounds[count]);
        if (job.is_direct && !step->slot_count) job.add(walker, &job.located, &(Stretches){count, bounds, outs, false});
        else
            for (Word n = 0; n < count; n++) OWN(add_part)(&job, outs[n], bounds[n], bounds[n + 1], true, true);
    }
}

#undef OWN
#undef T
#undef T_BYTES
#undef TOTAL
#undef TYPE_NAME
#undef CONJUGATED
