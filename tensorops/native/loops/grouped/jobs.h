// The jobs of a grouped problem. products.h includes this once for each of the four types of BLAS.
#include "strips.h"

#define WIDTH (TILE_COLUMNS / PARTS < STRIP_LINES ? TILE_COLUMNS / PARTS : STRIP_LINES)

// So many strips of a, times WIDTH columns of one strip of b, of which `count` exist.
INLINE void OWN(multiply_strips)(const Vector *a, const T *b, Word depth, const Outlet *outlets, Word column, Word count,
                                 const OWN(Finish) *finish, const int height) {
    Total totals[TILE_HEIGHT][WIDTH];
    UNROLLED for (int v = 0; v < height; v++) UNROLLED for (int c = 0; c < WIDTH; c++) {
        totals[v][c] = OWN(no_terms)();
        __builtin_prefetch(outlets[v].last + outlets[v].columns[column + c], 1);
    }
    _Pragma("GCC unroll 2") for (Word t = 0; t < depth; t++, b += LANE_COUNT) {
        Vector loaded[TILE_HEIGHT];
        UNROLLED for (int v = 0; v < height; v++) loaded[v] = a[v * depth + t];
        UNROLLED for (int n = 0; n < WIDTH * PARTS; n++) {
            const Vector factor = SPREAD(b[n]);
            UNROLLED for (int v = 0; v < height; v++)
                totals[v][n / PARTS].parts[n % PARTS] = MULTIPLY_ADD(loaded[v], factor, totals[v][n / PARTS].parts[n % PARTS]);
        }
    }
    const bool is_plain = !finish->has_alpha && !finish->reads_out;
    UNROLLED for (int v = 0; v < height; v++) {
        Vector values[WIDTH];
        UNROLLED for (int c = 0; c < WIDTH; c++) {
            values[c] = totals[v][c].parts[0];
#if PARTS == 2
            values[c] += OWN(times_i)(totals[v][c].parts[1], 1);
#endif
        }
        if (is_plain && outlets[v].is_whole) {
            // Columns past the end repeat the last one. They are written first, so that its own value stays.
            char *const target = outlets[v].last - (VECTOR_BYTES - ITEM_BYTES);
            const Word *const columns = outlets[v].columns + column;
            UNROLLED for (int c = WIDTH - 1; c >= 0; c--) store(target + columns[c], (Bytes)values[c]);
        } else {
            Vector spilled[WIDTH];
            UNROLLED for (int c = 0; c < WIDTH; c++) spilled[c] = values[c];
            OWN(put_strip)(outlets + v, spilled, column, count, finish);
        }
    }
}

// Inlined in a loop, the complex ones would lose a register to a constant.
#define DEFINE_STRIPS(height)                                                                                   \
    static __attribute__((noinline)) void OWN(multiply_strips_##height)(                                        \
        const Vector *a, const T *b, Word depth, const Outlet *outlets, Word column, Word count, const OWN(Finish) *finish) { \
        OWN(multiply_strips)(a, b, depth, outlets, column, count, finish, height);                              \
    }
DEFINE_STRIPS(1) DEFINE_STRIPS(2) DEFINE_STRIPS(3)

// All the packed rows, times all the packed columns.
static void OWN(multiply_packed)(const Errand *errand, Desk *desk, const OWN(Finish) *finish) {
    const Pieces *const columns = &desk->pieces[COLUMN_KIND];
    const Word depth = desk->pieces[TERM_KIND].lines, strips = desk->pieces[ROW_KIND].lines / STRIP_LINES;
    const Vector *b = (const Vector *)desk->b;
    for (const Span *own = columns->at; own < columns->at + columns->count; own++) {
        OWN(find_outlets)(errand, desk, *own);
        for (Word first = 0; first < own->count; first += WIDTH) {
            const T *const factors = (const T *)(b + first / STRIP_LINES * depth) + first % STRIP_LINES * PARTS;
            for (Word s = 0, height; s < strips; s += height) {
                height = next_height(strips - s);
                (height == 3 ? OWN(multiply_strips_3) : height == 2 ? OWN(multiply_strips_2) : OWN(multiply_strips_1))(
                    (const Vector *)desk->a + s * depth, factors, depth, desk->outlets + s, first, least(WIDTH, own->count - first), finish);
            }
        }
        b += padded(own->count, STRIP_LINES) / STRIP_LINES * depth;
    }
}

// Takes as many rows as the buffer holds with so many terms.
INLINE void OWN(take_rows)(const Errand *errand, Desk *desk, Span *rest, Word depth) {
    const Word tile = TILE_HEIGHT * STRIP_LINES, most = least(MOST_ROWS_AT_ONCE, A_BYTES / ITEM_BYTES / (depth + !depth)) / tile * tile;
    take_pieces(&desk->pieces[ROW_KIND], errand->table, rest, STRIP_LINES, STRIP_LINES, most, MOST_ROW_PIECES);
}

// A long sum is taken in rounds of one length, each of which adds to the result.
static void OWN(multiply_tiles)(const Errand *errand, Desk *desk, OWN(Finish) finish) {
    Span terms = errand->job->spans[TERM_KIND], columns = errand->job->spans[COLUMN_KIND];
    const Word rounds = 1 + (terms.count - 1) / (DEPTH_BYTES / ITEM_BYTES), depth = (terms.count + rounds - 1) / rounds;
    take_pieces(&desk->pieces[COLUMN_KIND], errand->table, &columns, STRIP_LINES, STRIP_LINES, MOST_COLUMNS_IN_JOB, MOST_DEPTH);
    do {
        take_pieces(&desk->pieces[TERM_KIND], errand->table, &terms, STAGE, 1, depth, MOST_DEPTH);
        OWN(pack)((Vector *)desk->b, errand, desk, B);
        for (Span rows = errand->job->spans[ROW_KIND]; rows.count > 0;) {
            OWN(take_rows)(errand, desk, &rows, desk->pieces[TERM_KIND].lines);
            OWN(pack)((Vector *)desk->a, errand, desk, A);
            OWN(multiply_packed)(errand, desk, &finish);
        }
        finish.reads_out = true, finish.has_beta = false;
    } while (terms.count > 0);
}

// The columns stand where a product has its terms.
static void OWN(copy_block)(const Errand *errand, Desk *desk, OWN(Finish) finish) {
    enum { BAND = 8 };
    const Span terms = errand->job->spans[TERM_KIND], columns = errand->job->spans[COLUMN_KIND];
    Vector *const strips = (Vector *)desk->a;
    for (Span rest = errand->job->spans[ROW_KIND]; rest.count > 0;) {
        OWN(take_rows)(errand, desk, &rest, columns.count);
        const Span rows = desk->pieces[ROW_KIND].at[0];
        const Word strip_count = desk->pieces[ROW_KIND].lines / STRIP_LINES;
        if (terms.count) {
            const Block block = block_of(errand, A, rows.group, terms.group);
            lay_out(desk->lines, errand, block, ROW_KIND, rows);
            lay_out(desk->terms, errand, block, COLUMN_KIND, columns);
            OWN(pack_block)(strips, columns.count, desk, start_in_batch(errand, A, block), rows.count, columns.count,
                            errand->table->along_terms[A], errand->table->is_conjugated[A]);
        } else {
            memset(strips, 0, (size_t)(strip_count * columns.count) * sizeof(Vector));
        }
        OWN(find_outlets)(errand, desk, columns);
        for (Word first = 0; first < columns.count; first += BAND)
            for (Word s = 0; s < strip_count; s++) {
                const Outlet *const outlet = desk->outlets + s;
                // The next band's lines are asked for, since the processor cannot foresee so many short runs.
                for (Word c = first + BAND; c < least(first + 2 * BAND, columns.count); c++) ask_for(outlet->last + outlet->columns[c]);
                OWN(put_strip)(outlet, strips + s * columns.count + first, first, least(BAND, columns.count - first), &finish);
            }
    }
}

// Adds a * b, or a alone, in double precision. A sign is -1 for a conjugate.
INLINE void OWN(add_element)(double *sum, const char *a, const char *b, const double *signs, const bool has_b) {
    const T *const x = (const T *)a, *const y = (const T *)b;
#if PARTS == 2
    const double x_im = signs[A] * x[1], y_im = has_b ? signs[B] * y[1] : 0;
    sum[0] += has_b ? (double)x[0] * y[0] - x_im * y_im : x[0];
    sum[1] += has_b ? x[0] * y_im + x_im * y[0] : x_im;
#else
    (void)signs, sum[0] += has_b ? (double)x[0] * y[0] : x[0];
#endif
}

// The job has at most MOST_COLUMNS_IN_JOB elements. The inner loop runs over them or over the terms, whichever are more.
INLINE void OWN(sum_elements)(const Errand *errand, Desk *desk, OWN(Finish) finish, const bool has_b) {
    const Span *const spans = errand->job->spans, elements = spans[BATCH];
    const double signs[2] = {errand->table->is_conjugated[A] ? -1 : 1, errand->table->is_conjugated[B] ? -1 : 1};
    Word *const places[2] = {desk->columns[0], desk->columns[1]}, *const terms[2] = {desk->columns[2], desk->columns[3]};
    double(*const restrict sums)[PARTS] = memset(desk->a, 0, (size_t)elements.count * PARTS * sizeof(double));
    for (Span rest = spans[TERM_KIND]; rest.count > 0;) {
        const Span piece = take_piece(errand->table, &rest, STAGE, MOST_COLUMNS_IN_JOB);
        const char *starts[2];
        for (int t = A; t <= has_b; t++) {
            const Block block = block_of(errand, t, spans[t == A ? ROW_KIND : COLUMN_KIND].group, piece.group);
            starts[t] = block_start(errand, t, block);
            lay_out(places[t], errand, block, BATCH, elements);
            lay_out(terms[t], errand, block, TERM_KIND, piece);
        }
#define OPERAND(tensor, e, t) (starts[tensor] + places[tensor][e] + terms[tensor][t])
        if (piece.count >= elements.count || (errand->table->along_terms[A] && piece.count >= 8))
            for (Word e = 0; e < elements.count; e++) {
                double own[GROUP][PARTS] = {{0}};
                for (Word t = 0; t < piece.count; t += GROUP)
                    UNROLLED for (int n = 0; n < GROUP; n++)
                        if (t + n < piece.count) OWN(add_element)(own[n], OPERAND(A, e, t + n), OPERAND(has_b, e, t + n), signs, has_b);
                UNROLLED for (int n = 0; n < GROUP * PARTS; n++) sums[e][n % PARTS] += own[n / PARTS][n % PARTS];
            }
        else
            for (Word t = 0; t < piece.count; t++)
                for (Word e = 0; e < elements.count; e++) OWN(add_element)(sums[e], OPERAND(A, e, t), OPERAND(has_b, e, t), signs, has_b);
#undef OPERAND
    }
    const Block block = block_of(errand, OUT, spans[ROW_KIND].group, spans[COLUMN_KIND].group);
    const Word no_column = 0;
    lay_out(desk->lines, errand, block, BATCH, elements);
    for (Word first = 0; first < elements.count; first += STRIP_LINES) {
        const Word count = least(STRIP_LINES, elements.count - first);
        const Outlet outlet = OWN(outlet_of)(block_start(errand, OUT, block), desk->lines + first, count, &no_column);
        Vector value;
        UNROLLED for (int n = 0; n < LANE_COUNT; n++) value[n] = (T)sums[first + least(n / PARTS, count - 1)][n % PARTS];
        OWN(put_strip)(&outlet, &value, 0, 1, &finish);
    }
}

static void OWN(run_grouped)(const Call *call, Word number, char *scratch) {
    const Grouped *const table = (const Grouped *)call->program;
    const Job *const job = &table->jobs[number];
    const GroupedProduct *const product = (const GroupedProduct *)((const char *)table->jobs + table->products_at) + job->product;
    char *const *const given = call->addresses;
    char *const out = given[table->input_count] + (Word)job->part * product->part_stride * ITEM_BYTES;
    Errand errand = {table, job, product, {given[0], given[table->input_count - 1], out}, ITEM_BYTES, job->spans[BATCH].first};
    const OWN(Finish) finish = OWN(finish_of)(table, call->scalars);
    Desk *const desk = (Desk *)scratch;
    if (table->head.method == SUM_ELEMENTS && table->input_count > 1) OWN(sum_elements)(&errand, desk, finish, true);
    else if (table->head.method == SUM_ELEMENTS) OWN(sum_elements)(&errand, desk, finish, false);
    else
        for (const Word end = errand.batch + job->spans[BATCH].count; errand.batch < end; errand.batch++)
            (table->head.method == COPY_BLOCKS ? OWN(copy_block) : OWN(multiply_tiles))(&errand, desk, finish);
}

#undef ITEM_BYTES
#undef STRIP_LINES
#undef WIDTH
