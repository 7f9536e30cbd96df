// A step with indexed axes, as engines/cpu/indexed.py writes it, and how its entries are found.
// core/indexed/nest.py explains rows, segments, entries and slots.

enum { MOST_INPUTS = 6, MOST_GATHERS = 4, MOST_DIGITS = 24 };
// So many entries are located at a time. No running total in the arithmetic's own type has more terms.
enum { LOCATED = 256, ENTRIES_AHEAD = 16 };
enum { OF_ROW, OF_SEGMENT, OF_OUTER, OF_INNER, NUMBERINGS };

// The digits of each numbering lie together, fastest first. The positions that are looked up come last.
typedef struct {
    Word extent, magic, shift;
} Digit;

typedef struct {
    Word address, lane_stride, is_conjugated;
    Word strides[MOST_DIGITS];  // in bytes
} Addressed;

typedef struct {
    Word type, scaling;
    Word input_count, lane_input_count, gather_count;  // the inputs that have the lane come first
    Word width, piece, pieces, sums_lanes;             // a lane that is kept is cut into pieces
    Word segments, ranges;                             // each row and piece has a job for each range of segments
    Word inner_entries;                                // for each outer one
    Word segment_entries;                              // for each segment, or for each sorted entry of it
    Word order_address;                                // the ends follow it. With NONE, segments are alike
    Word first_digit[NUMBERINGS + 1];
    Digit digits[MOST_DIGITS];
    Addressed inputs[MOST_INPUTS], gathers[MOST_GATHERS], out;
    Word slot_count;  // 0 if nothing is unrolled
    Word slots[];     // for each: its offset in out, its count of terms, and for each term every input's offset
} Indexed;

// Terms of a sum, each a product of rows and a factor.
typedef struct {
    uintptr_t at[MOST_INPUTS][LOCATED + ENTRIES_AHEAD];
} Terms;

// Stretches of terms that lie one after another, and where each one's sum goes. It may be added to what is there.
typedef struct {
    Word count;
    const Word *bounds;
    const uintptr_t *sums;
    bool adds;
} Stretches;

typedef struct {
    const Indexed *step;
    const int32_t *order, *ends;
    uintptr_t inputs[MOST_INPUTS], gathers[MOST_GATHERS], out;  // where the job's row and piece start
    Word width, segment, end_segment;
} Walker;

INLINE uint32_t quotient_of(uint32_t number, const Digit *digit) {
    return (number + (uint32_t)((uint64_t)number * (uint32_t)digit->magic >> 32)) >> digit->shift;
}

INLINE Word offset_of(const Indexed *step, const Addressed *tensor, int numbering, uint32_t number) {
    const Word first = step->first_digit[numbering], last = step->first_digit[numbering + 1] - 1;
    Word offset = 0;
    for (Word d = first; d < last; d++) {
        const uint32_t rest = quotient_of(number, &step->digits[d]);
        offset += (number - rest * step->digits[d].extent) * tensor->strides[d];
        number = rest;
    }
    return last < first ? 0 : offset + number * tensor->strides[last];
}

INLINE Word start_of(const Walker *walker, Word segment) {
    return (!walker->ends ? segment : segment ? walker->ends[segment - 1] : 0) * walker->step->segment_entries;
}

// Ranges are alike in their sum of entries and segments, so that long segments at one end do not fall to one job.
static Word first_segment_of(const Walker *walker, Word range) {
    const Indexed *step = walker->step;
    const Word all = start_of(walker, step->segments) + step->segments;
    const Word wanted = range == step->ranges ? all : all / step->ranges * range;
    Word low = 0, high = step->segments;
    while (low < high) {
        const Word middle = (low + high) / 2;
        if (start_of(walker, middle) + middle < wanted) low = middle + 1;
        else high = middle;
    }
    return low;
}

static Walker begin_job(const Call *call, Word job) {
    const Indexed *step = (const Indexed *)(call->program + 1);
    const Word range = job % step->ranges, lane = job / step->ranges % step->pieces * step->piece;
    const uint32_t row = (uint32_t)(job / step->ranges / step->pieces);
    Walker walker = {.step = step, .width = least(step->piece, step->width - lane)};
#define START(tensor) \
    (uintptr_t)call->addresses[(tensor).address] + (uintptr_t)(offset_of(step, &(tensor), OF_ROW, row) + lane * (tensor).lane_stride)
    for (Word n = 0; n < step->input_count; n++) walker.inputs[n] = START(step->inputs[n]);
    for (Word n = 0; n < step->gather_count; n++) walker.gathers[n] = START(step->gathers[n]);
    walker.out = START(step->out);
#undef START
    if (step->order_address != NONE) {
        walker.order = (const int32_t *)call->addresses[step->order_address];
        walker.ends = (const int32_t *)call->addresses[step->order_address + 1];
    }
    walker.segment = first_segment_of(&walker, range), walker.end_segment = first_segment_of(&walker, range + 1);
    return walker;
}

// Lists as many of the next segments as fit a batch, and at least one: where their entries end, and their places in out.
static Word find_segments(const Walker *walker, Word *restrict bounds, uintptr_t *restrict outs) {
    const Indexed *step = walker->step;
    const Word first = walker->segment, most = least(LOCATED, walker->end_segment - first), start = start_of(walker, first);
    const Word fastest = step->first_digit[OF_SEGMENT], stride = step->out.strides[fastest];
    const Word extent = fastest < step->first_digit[OF_OUTER] ? step->digits[fastest].extent : 1;
    Word count = 0;
    bounds[0] = 0;
    while (count < most && ((bounds[count + 1] = start_of(walker, first + count + 1) - start) <= LOCATED || !count)) count++;
    for (Word n = 0, run = extent - first % extent; n < count; run = extent) {
        uintptr_t out = walker->out + (uintptr_t)offset_of(step, &step->out, OF_SEGMENT, (uint32_t)(first + n));
        for (const Word end = least(count, n + run); n < end; n++, out += (uintptr_t)stride) outs[n] = out;
    }
    return count;
}

typedef uint32_t Digits[MOST_DIGITS][LOCATED];

// The number lies in the place of its slowest digit, which is what is left of it.
INLINE void split_numbers(const Indexed *step, int numbering, Digits digits, Word count) {
    const Word last = step->first_digit[numbering + 1] - 1;
    for (Word d = step->first_digit[numbering]; d < last; d++) {
        const Digit digit = step->digits[d];
        uint32_t *restrict own = digits[d], *restrict numbers = digits[last];
        for (Word n = 0; n < count; n++) {
            const uint32_t rest = quotient_of(numbers[n], &digit);
            own[n] = numbers[n] - rest * (uint32_t)digit.extent, numbers[n] = rest;
        }
    }
}

INLINE void address_all(const Addressed *tensor, uintptr_t start, Digits digits, Word first, Word end, Word count,
                        uintptr_t *restrict at) {
    while (first < end - 1 && !tensor->strides[first]) first++;
    const uintptr_t first_stride = first < end ? (uintptr_t)tensor->strides[first] : 0;
    for (Word n = 0; n < count; n++) at[n] = first_stride ? start + digits[first][n] * first_stride : start;
    for (Word d = first + 1; d < end; d++) {
        const uintptr_t stride = (uintptr_t)tensor->strides[d];
        if (stride)
            for (Word n = 0; n < count; n++) at[n] += digits[d][n] * stride;
    }
}

// Finds each input's element for so many entries, a digit at a time, in loops that the compiler vectorises.
static void locate(const Walker *walker, Word first_entry, Word count, Terms *terms) {
    const Indexed *step = walker->step;
    const Word first = step->first_digit[OF_OUTER], first_inner = step->first_digit[OF_INNER];
    const Word first_picked = step->first_digit[NUMBERINGS], inner_entries = step->inner_entries;
    Digits digits;
    uint32_t unused[LOCATED];
    uint32_t *const outers = first_inner > first ? digits[first_inner - 1] : unused;
    uint32_t *const inners = first_picked > first_inner ? digits[first_picked - 1] : unused;
    if (!count) return;
    Word outer = first_entry / inner_entries, inner = first_entry % inner_entries;
    if (inner_entries == 1) {
        memset(inners, 0, (size_t)count * sizeof *inners);
        if (walker->order) memcpy(outers, walker->order + outer, (size_t)count * sizeof *outers);
        else
            for (uint32_t n = 0; n < (uint32_t)count; n++) outers[n] = (uint32_t)outer + n;
    }
    for (Word n = 0; n < count && inner_entries > 1; n++) {
        inners[n] = (uint32_t)inner, outers[n] = (uint32_t)(walker->order ? walker->order[outer] : outer);
        if (++inner == inner_entries) inner = 0, outer++;
    }
    split_numbers(step, OF_OUTER, digits, count), split_numbers(step, OF_INNER, digits, count);
    for (Word g = 0; g < step->gather_count; g++) {
        if (first_picked == first + 1 && !walker->order && inner_entries == 1 && step->gathers[g].strides[first] == sizeof(int32_t)) {
            memcpy(digits[first_picked + g], (const int32_t *)walker->gathers[g] + outer, (size_t)count * sizeof(int32_t));
            continue;
        }
        address_all(&step->gathers[g], walker->gathers[g], digits, first, first_picked, count, terms->at[0]);
        for (Word n = 0; n < count; n++) digits[first_picked + g][n] = *(const uint32_t *)terms->at[0][n];
    }
    for (Word t = 0; t < step->input_count; t++)
        address_all(&step->inputs[t], walker->inputs[t], digits, first, first_picked + step->gather_count, count, terms->at[t]);
}
