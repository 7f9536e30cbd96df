// Walking over a step's boxes. A job is one box of the result, with all the boxes of its sum or of one part of that.
#define _DEFAULT_SOURCE
#include "loops.h"

#include <stdlib.h>
#include <sys/mman.h>

static const Step *first_step(const Program *program) { return (const Step *)(program + 1); }
static const Step *next_step(const Step *step) { return (const Step *)&step->modes[step->mode_count]; }

// The boxes of the kept modes, or of the summed ones. Modes that fit in one box are left out.
typedef struct {
    int count, modes[MOST_MODES];
    Word boxes[MOST_MODES], digits[MOST_MODES], total;
} Walk;

static void begin_walk(Walk *walk, const Step *step, bool over_kept) {
    walk->count = 0;
    walk->total = 1;
    for (int n = 0; n < step->mode_count; n++) {
        const Mode *mode = &step->modes[step->modes[n].walked];
        if (mode->box >= mode->extent || (mode->strides[OUT] != 0) != over_kept) continue;
        walk->modes[walk->count] = (int)step->modes[n].walked;
        walk->total *= walk->boxes[walk->count++] = (mode->extent - 1) / mode->box + 1;
    }
}

static void seek(Walk *walk, Word box) {
    for (int n = 0; n < walk->count; box /= walk->boxes[n++]) walk->digits[n] = box % walk->boxes[n];
}

static void advance(Walk *walk) {
    for (int n = 0; n < walk->count && ++walk->digits[n] == walk->boxes[n]; n++) walk->digits[n] = 0;
}

// Moves the addresses to the walk's box, and gives a bit for each mode in which it is short.
static uint64_t locate(const Walk *walk, const Step *step, char **addresses) {
    uint64_t short_modes = 0;
    for (int n = 0; n < walk->count; n++) {
        const Mode *mode = &step->modes[walk->modes[n]];
        const Word first = walk->digits[n] * mode->box;
        for (int t = 0; t < TENSORS; t++) addresses[t] += first * mode->strides[t];
        short_modes |= (uint64_t)(mode->extent - first < mode->box) << walk->modes[n];
    }
    return short_modes;
}

// Adds the distances to the walk's next box. False if that is its first one again.
static bool add_leads(const Walk *walk, const Step *step, Word *leads) {
    for (int n = 0; n < walk->count; n++) {
        const Mode *mode = &step->modes[walk->modes[n]];
        const bool is_last = walk->digits[n] + 1 == walk->boxes[n];
        for (int t = 0; t < TENSORS; t++) leads[t] += (is_last ? -walk->digits[n] : 1) * mode->box * mode->strides[t];
        if (!is_last) return true;
    }
    return false;
}

// After a block's last box comes the next block's first.
static void find_leads(Shape *shape, const Step *step, const Walk *summed, const Walk *kept) {
    Word leads[TENSORS] = {0};
    const bool ends_block = !add_leads(summed, step, leads) && !add_leads(kept, step, leads);
    for (int t = 0; t < TENSORS; t++) {
        const Tensor *const tensor = &step->tensors[t];
        leads[t] = tensor->is_far ? leads[t] + ends_block * tensor->block_stride : 0;
        shape->product.leads[t] = tensor->elements ? 0 : leads[t];
        shape->moves[t].lead = t == OUT ? (Pair){0, leads[t]} : (Pair){leads[t], 0};
    }
    shape->fetch_out.lead = (Pair){leads[OUT], 0};
    if (step->loop == COPY) shape->moves[A].lead.second = shape->product.leads[OUT];
}

// A new shape takes the place of the one that was used longest ago. NULL if memory is short.
static Shape *shape_of(Cursor *cursor, uint64_t short_modes) {
    Shape *oldest = cursor->shapes;
    for (Shape *shape = cursor->shapes; shape < cursor->shapes + KEPT_SHAPES; shape++) {
        if (shape->used_at && shape->short_modes == short_modes) return shape->used_at = ++cursor->clock, shape;
        if (shape->used_at < oldest->used_at) oldest = shape;
    }
    oldest->short_modes = short_modes;
    oldest->used_at = lay_out_box(oldest, cursor->step) ? ++cursor->clock : 0;
    return oldest->used_at ? oldest : NULL;
}

static void fetch(const Loops *loops, const Move *move, const Tensor *tensor, const char *source, char *scratch,
                  char *target) {
    loops->move(move, source, tensor->widen == NONE ? target : scratch + tensor->raw);
    if (tensor->widen != NONE)
        loops->conversions[tensor->widen].convert(scratch + tensor->raw, target, tensor->elements);
}

static void run_box(const Call *call, const Step *step, Cursor *cursor, const Shape *shape, char *scratch, char **at) {
    for (int t = 0; t < TENSORS; t++) {
        const Tensor *tensor = &step->tensors[t];
        if (!tensor->elements) continue;
        // In an operand that overlaps itself, boxes of two shapes can start at one address.
        const Staged wanted = {at[t], shape->short_modes & (uint64_t)tensor->modes}, held = cursor->staged[t];
        // A copy scales its buffer in place, so that one never serves twice.
        if (t != OUT &&
            (held.source != wanted.source || held.short_modes != wanted.short_modes || step->loop == COPY)) {
            fetch(call->loops, &shape->moves[t], tensor, at[t], scratch, scratch + tensor->ready);
            cursor->staged[t] = wanted;
        }
        at[t] = scratch + tensor->ready;
    }
    if (step->loop != COPY) {
        const Arithmetic *own = call->loops->arithmetics[step->arithmetic];
        Multiply *const tiles = step->slab_vectors ? own->tiles_on_panels : own->tiles;
        Multiply *const multiply = step->loop == TILES ? tiles : step->loop == LANES ? own->lanes : own->dots;
        multiply(&shape->product, at[A], at[B], at[OUT]);
    } else if (!step->tensors[A].elements) {
        call->loops->move(&shape->moves[A], at[A], at[OUT]);
    }
}

static void write_result(const Call *call, const Step *step, const Shape *shape, char *scratch, char *target) {
    const Loops *loops = call->loops;
    const Tensor *out = &step->tensors[OUT];
    char *values = scratch + out->ready, *former = step->scaling == ALPHA_AND_BETA ? scratch + step->former : NULL;
    if (former) fetch(loops, &shape->fetch_out, out, target, scratch, former);
    if (step->scaling)
        loops->arithmetics[step->arithmetic]->scale(values, former, out->elements * step->itemsize, call->scalars);
    if (out->narrow != NONE) loops->conversions[out->narrow].convert(values, scratch + out->raw, out->elements);
    loops->move(&shape->moves[OUT], out->narrow == NONE ? values : scratch + out->raw, target);
}

static bool run_step(const Call *call, const Step *step, Cursor *cursor, char *scratch, Word block, Word first,
                     Word end) {
    const Word blocks_per_part = step->sums_blocks ? call->program->blocks_per_job : 1;
    const bool continues_part = block % blocks_per_part > 0;
    const Tensor *const out = &step->tensors[OUT];
    char *bases[TENSORS];
    for (int t = 0; t < TENSORS; t++) {
        const Tensor *tensor = &step->tensors[t];
        bases[t] = (tensor->base == NONE ? scratch : call->addresses[tensor->base]) + tensor->offset +
                   (t == OUT ? block / blocks_per_part : block) * tensor->block_stride;
    }
    for (int n = 0; cursor->step != step && n < KEPT_SHAPES; n++) cursor->shapes[n].used_at = 0;
    cursor->step = step;
    // Steps share their buffers, so nothing is left in them.
    cursor->staged[A].source = cursor->staged[B].source = NULL;
    Shape *shape = NULL;
    Walk kept, summed;
    begin_walk(&kept, step, true);
    begin_walk(&summed, step, false);
    seek(&kept, first % kept.total);
    for (Word job = first; job < least(end, kept.total * step->parts); job++, advance(&kept)) {
        const Word part = job / kept.total, share = summed.total / step->parts, longer = summed.total % step->parts;
        char *corner[TENSORS] = {bases[A], bases[B], bases[OUT] + part * step->part_stride};
        const uint64_t short_kept = locate(&kept, step, corner);
        seek(&summed, part * share + least(part, longer));
        for (Word round = 0; round < share + (part < longer); round++, advance(&summed)) {
            char *at[TENSORS] = {corner[A], corner[B], corner[OUT]};
            if (!(shape = shape_of(cursor, short_kept | locate(&summed, step, at)))) return false;
            if (continues_part && !round && out->elements)
                fetch(call->loops, &shape->fetch_out, out, corner[OUT], scratch, scratch + out->ready);
            shape->product.accumulates = round > 0 || continues_part;
            shape->product.panels = scratch + step->panels;
            find_leads(shape, step, &summed, &kept);
            run_box(call, step, cursor, shape, scratch, at);
        }
        if (out->elements) write_result(call, step, shape, scratch, corner[OUT]);
    }
    return true;
}

Word job_count(const Program *program) {
    if (program->blocks < 0) return program->blocks_per_job;
    if (program->blocks) return (program->blocks - 1) / program->blocks_per_job + 1;
    Walk kept;
    begin_walk(&kept, first_step(program), true);
    return kept.total * first_step(program)->parts;
}

bool begin_call(Worker *worker, const Call *call) {
    for (int n = 0; n < MOST_STEPS; n++) worker->cursors[n].step = NULL;
    if (call->program->scratch_bytes <= worker->scratch_bytes) return true;
    // In small pages a large buffer would fall unevenly on the sets of the second-level cache.
    const Word unit = call->program->scratch_bytes > HUGE_PAGE_BYTES / 8 ? HUGE_PAGE_BYTES : HUGE_PAGE_BYTES / 8;
    const Word bytes = (call->program->scratch_bytes + unit - 1) / unit * unit;
    free(worker->scratch);
    worker->scratch_bytes = (worker->scratch = aligned_alloc((size_t)unit, (size_t)bytes)) ? bytes : 0;
    if (!worker->scratch) return false;
#ifdef MADV_HUGEPAGE
    if (unit == HUGE_PAGE_BYTES) madvise(worker->scratch, (size_t)bytes, MADV_HUGEPAGE);
#endif
    return true;
}

bool run_jobs(Worker *worker, const Call *call, Word first, Word end) {
    const Program *program = call->program;
    if (program->blocks == GROUPED) {
        const Arithmetic *const own = call->loops->arithmetics[((const GroupedHead *)program)->arithmetic];
        for (Word job = first; job < end; job++) own->run_grouped(call, job, worker->scratch);
        return true;
    }
    if (program->blocks == INDEXED) {
        for (Word job = first; job < end; job++) call->loops->run_indexed(call, job, worker->scratch);
        return true;
    }
    if (program->blocks == POINTWISE) {
        call->loops->run_pointwise((const Word *)(program + 1), call->addresses, worker->scratch, first, end);
        return true;
    }
    if (!program->blocks) return run_step(call, first_step(program), worker->cursors, worker->scratch, 0, first, end);
    const Word each = program->blocks_per_job;
    for (Word block = first * each; block < least(end * each, program->blocks); block++) {
        const Step *step = first_step(program);
        for (int n = 0; block == program->blocks - 1 && n < program->step_count; n++) step = next_step(step);
        for (int n = 0; n < program->step_count; n++, step = next_step(step))
            if (!run_step(call, step, &worker->cursors[n], worker->scratch, block, 0, INT64_MAX)) return false;
    }
    return true;
}
