// From the shape of a box to tables of offsets, so that no inner loop needs to know how many modes there are.
#include "loops.h"

#include <stdlib.h>

// A move's inner table has this many runs or bytes, which repays starting its loop.
enum { LEAST_RUNS = 64, LEAST_BYTES = 2048 };
// So much stays in the second-level cache beside a step's other data, as CACHED_BYTES in sides.py assumes.
enum { NEAR_BYTES = 1 << 19 };

typedef struct {
    Word count, strides[TENSORS];
} Axis;

typedef struct {
    int count;
    Axis at[MOST_MODES + 1];
} Axes;

static Word volume_of(const Axes *axes) {
    Word volume = 1;
    for (int n = 0; n < axes->count; n++) volume *= axes->at[n].count;
    return volume;
}

static Axis taken_from(Axes *axes, int position) {
    const Axis axis = axes->at[position];
    memmove(&axes->at[position], &axes->at[position + 1], (size_t)(--axes->count - position) * sizeof(Axis));
    return axis;
}

// The axis that continues a run of so many bytes in each of the tensors that `mask` names, or NONE.
static int continuing(const Axes *axes, Word mask, Word run_bytes) {
    for (int n = 0; n < axes->count; n++) {
        bool continues = true;
        for (int t = 0; t < TENSORS; t++) continues &= !(mask >> t & 1) || axes->at[n].strides[t] == run_bytes;
        if (continues) return n;
    }
    return NONE;
}

static Word take_run(Axes *axes, Word mask, Word run_bytes) {
    for (int n; (n = continuing(axes, mask, run_bytes)) != NONE;) run_bytes *= taken_from(axes, n).count;
    return run_bytes;
}

// An axis that continues another in both the source and the target becomes part of it.
static void join_axes(Axes *axes) {
    for (int n = 1; n < axes->count; n++) {
        Axis *const before = &axes->at[n - 1];
        const Word *const strides = axes->at[n].strides;
        if (strides[0] == before->count * before->strides[0] && strides[1] == before->count * before->strides[1])
            before->count *= taken_from(axes, n--).count;
    }
}

static void sort_by_stride(Axes *axes, int t) {
    for (int n = 1; n < axes->count; n++) {
        const Axis axis = axes->at[n];
        int place = n;
        for (; place && llabs(axes->at[place - 1].strides[t]) > llabs(axis.strides[t]); place--)
            axes->at[place] = axes->at[place - 1];
        axes->at[place] = axis;
    }
}

// An entry has `width` words, of which the first are offsets. The first axis changes fastest.
INLINE bool fill(Table *table, const Axes *axes, const int width) {
    const Word bytes = (table->count = volume_of(axes)) * width * (Word)sizeof(Word);
    if (bytes > table->room_bytes) {
        free(table->entries);
        table->room_bytes = (table->entries = malloc((size_t)bytes)) ? bytes : 0;
        if (!table->entries) return false;
    }
    Word *words = memset(table->entries, 0, (size_t)width * sizeof(Word)), filled = width;
    for (int n = 0; n < axes->count; n++) {
        const Axis axis = axes->at[n];
        for (Word i = filled; i < filled * axis.count; i += width)
            UNROLLED for (int t = 0; t < width; t++)
                words[i + t] = words[i - filled + t] + (t < TENSORS ? axis.strides[t] : 0);
        filled *= axis.count;
    }
    return true;
}

static bool fill_pairs(Table *table, const Axes *axes) { return fill(table, axes, 2); }
static bool fill_places(Table *table, const Axes *axes) { return fill(table, axes, 4); }

// The count of `few` if the first axis of `many` continues them in tensor t, and else 0. Its other axes join the rest.
static Word woven_rows(const Axes *few, Axes *many, Axes *rest, int t, Word run_bytes, Word vector_bytes) {
    const Word rows = volume_of(few);
    if (!can_weave(rows, run_bytes, vector_bytes) || !many->count) return 0;
    const Word lanes = (run_bytes < 4 ? 16 : vector_bytes) / run_bytes;
    if (many->at[0].count < lanes || many->at[0].strides[t] != rows * run_bytes) return 0;
    while (many->count > 1) rest->at[rest->count++] = taken_from(many, 1);
    return rows;
}

// The axes have the source's strides first and the target's second.
static bool lay_out_move(Move *move, Axes *axes, Word itemsize, Word vector_bytes, bool follows_source) {
    const Word run_bytes = move->run_bytes = take_run(axes, 3, itemsize);
    const int leader = follows_source ? 0 : 1;
    sort_by_stride(axes, leader);
    join_axes(axes);
    Axes along, across;
    along.count = across.count = 0;
    move->follows_source = follows_source;
    const bool transposes = run_bytes <= 8 && !(run_bytes & (run_bytes - 1)) &&
                            continuing(axes, 1, run_bytes) != NONE && continuing(axes, 2, run_bytes) != NONE;
    // The two sides of a transpose compete for axes, and the shorter one chooses first.
    while (transposes) {
        const Word written = volume_of(&along), read = volume_of(&across);
        const int writes = continuing(axes, 2, written * run_bytes), reads = continuing(axes, 1, read * run_bytes);
        if (writes != NONE && (reads == NONE || written <= read)) along.at[along.count++] = taken_from(axes, writes);
        else if (reads != NONE) across.at[across.count++] = taken_from(axes, reads);
        else break;
    }
    move->woven_rows = transposes ? woven_rows(&across, &along, axes, 0, run_bytes, vector_bytes) +
                                        woven_rows(&along, &across, axes, 1, run_bytes, vector_bytes)
                                  : 0;
    sort_by_stride(axes, leader);
    const Word least_runs = transposes ? 0 : least(LEAST_RUNS, LEAST_BYTES / run_bytes);
    while (axes->count && volume_of(&along) < least_runs) along.at[along.count++] = taken_from(axes, 0);
    // The long side of a weave needs no entries.
    move->along.count = volume_of(&along), move->across.count = volume_of(&across);
    const Word most = move->woven_rows ? move->woven_rows : INT64_MAX;
    return (move->along.count > most || fill_pairs(&move->along, &along)) &&
           (move->across.count > most || fill_pairs(&move->across, &across)) && fill_pairs(&move->outer, axes);
}

// Between a tensor and its buffer.
static bool lay_out_staging(Move *move, const Step *step, const Word *counts, int t, bool fetches) {
    const Word itemsize = step->tensors[t].itemsize;
    Axes axes;
    axes.count = 0;
    for (int m = 0; m < step->mode_count; m++) {
        const Word own = step->modes[m].strides[t], staged = step->modes[m].staged[t] * itemsize;
        if (counts[m] > 1 && staged)
            axes.at[axes.count++] = (Axis){counts[m], {fetches ? own : staged, fetches ? staged : own}};
    }
    const bool is_buffer_far = step->tensors[t].elements * itemsize > NEAR_BYTES;
    move->is_source_far = fetches ? step->tensors[t].is_far : is_buffer_far;
    move->is_target_far = fetches ? is_buffer_far : step->tensors[t].is_far;
    return lay_out_move(move, &axes, itemsize, step->vector_bytes, fetches);
}

static bool lay_out_copy(Move *move, const Step *step, const Word *counts) {
    Axes axes;
    axes.count = 0;
    for (int m = 0; m < step->mode_count; m++)
        if (counts[m] > 1)
            axes.at[axes.count++] = (Axis){counts[m], {step->modes[m].strides[A], step->modes[m].strides[OUT]}};
    move->is_source_far = step->tensors[A].is_far;
    move->is_target_far = step->tensors[OUT].is_far;
    return lay_out_move(move, &axes, step->tensors[A].itemsize, step->vector_bytes, false);
}

// Each run is cut into vectors, of which the last may be short.
static bool lay_out_vectors(Product *product, const Step *step, Axes *axes) {
    Table *const table = &product->tables[VECTORS];
    const Word vector_bytes = step->vector_bytes;
    const Word run_bytes = take_run(axes, step->vector_tensors, step->itemsize),
               count = (run_bytes - 1) / vector_bytes + 1;
    memmove(&axes->at[1], &axes->at[0], (size_t)axes->count++ * sizeof(Axis));
    axes->at[0].count = product->run_vectors = count;
    for (int t = 0; t < TENSORS; t++) axes->at[0].strides[t] = step->vector_tensors >> t & 1 ? vector_bytes : 0;
    if (!fill_places(table, axes)) return false;
    Place *places = table->entries;
    for (Word first = 0; first < table->count; first += count)
        for (Word n = 0; n < count; n++) places[first + n].bytes = least(vector_bytes, run_bytes - n * vector_bytes);
    return true;
}

static bool lay_out_panel_terms(Table *table, const Step *step, Axes *axes) {
    Word stride = TILE_HEIGHT * step->vector_bytes;
    for (int n = 0; n < axes->count; stride *= axes->at[n++].count) axes->at[n].strides[A] = stride;
    return fill_pairs(table, axes);
}

// It stays empty if the box is not worth asking for.
static bool lay_out_footprint(Footprint *footprint, const Step *step, const Word *counts, int t) {
    const Tensor *const tensor = &step->tensors[t];
    footprint->runs.count = 0;
    if (!tensor->is_far || tensor->elements) return true;
    Axes axes;
    axes.count = 0;
    for (int m = 0; m < step->mode_count; m++)
        if (counts[m] > 1 && step->modes[m].strides[t])
            axes.at[axes.count++] = (Axis){counts[m], {step->modes[m].strides[t]}};
    const Word run_bytes = footprint->run_bytes = take_run(&axes, 1, tensor->itemsize);
    if (run_bytes < LINE_BYTES / 2 || volume_of(&axes) * run_bytes > NEAR_BYTES) return true;
    sort_by_stride(&axes, 0);
    return fill(&footprint->runs, &axes, 1);
}

static bool lay_out_product(Product *product, const Step *step, const Word *counts) {
    for (int t = B; step->loop == TILES && t < TENSORS; t++)
        if (!lay_out_footprint(&product->footprints[t], step, counts, t)) return false;
    for (int role = 0; role < ROLES; role++) {
        Axes axes;
        axes.count = 0;
        for (int m = 0; m < step->mode_count; m++) {
            const Mode *mode = &step->modes[m];
            if (mode->role != role || counts[m] == 1) continue;
            Axis *axis = &axes.at[axes.count++];
            axis->count = counts[m];
            for (int t = 0; t < TENSORS; t++)
                axis->strides[t] = step->tensors[t].elements ? mode->staged[t] * step->itemsize : mode->strides[t];
        }
        Table *table = &product->tables[role];
        if (!(role == VECTORS ? lay_out_vectors(product, step, &axes)
                              : (role == TERMS ? fill_pairs : fill_places)(table, &axes)))
            return false;
        if (role == TERMS && step->slab_vectors && !lay_out_panel_terms(&product->panel_terms, step, &axes))
            return false;
    }
    return true;
}

bool lay_out_box(Shape *shape, const Step *step) {
    Word counts[MOST_MODES];
    for (int m = 0; m < step->mode_count; m++) {
        const Mode *mode = &step->modes[m];
        counts[m] = shape->short_modes >> m & 1 ? mode->extent % mode->box : least(mode->box, mode->extent);
    }
    shape->product.step = step;
    for (int t = 0; t < TENSORS; t++)
        if (step->tensors[t].elements && !lay_out_staging(&shape->moves[t], step, counts, t, t != OUT)) return false;
    const bool fetches_out = step->scaling == ALPHA_AND_BETA || (step->sums_blocks && step->tensors[OUT].elements);
    if (fetches_out && !lay_out_staging(&shape->fetch_out, step, counts, OUT, true)) return false;
    if (step->loop != COPY) return lay_out_product(&shape->product, step, counts);
    return step->tensors[A].elements || lay_out_copy(&shape->moves[A], step, counts);
}

static void free_move(Move *move) {
    free(move->along.entries);
    free(move->across.entries);
    free(move->outer.entries);
}

void free_tables(Shape *shape) {
    for (int role = 0; role < ROLES; role++) free(shape->product.tables[role].entries);
    for (int t = 0; t < TENSORS; t++) free_move(&shape->moves[t]);
    for (int t = 0; t < TENSORS; t++) free(shape->product.footprints[t].runs.entries);
    free(shape->product.panel_terms.entries);
    free_move(&shape->fetch_out);
}
