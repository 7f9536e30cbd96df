// Strips: the lines that fill one vector, for term after term. Blocks are packed into strips, and results leave from them.
// products.h includes this once for each of the four types of BLAS.

#define ITEM_BYTES (T_BYTES * PARTS)
#define STRIP_LINES (VECTOR_BYTES / ITEM_BYTES)

#if PARTS == 2
INLINE Vector OWN(conjugated)(Vector value, bool conjugates) {
    return conjugates ? value * (Vector){JOINED(EACH_, LANE_COUNT)(ALTERNATING, -1, 0)} : value;
}
#else
INLINE Vector OWN(conjugated)(Vector value, bool conjugates) { return (void)conjugates, value; }
#endif

// Swaps the corners of every square of `side` by `side` elements, for each power of two.
#define FROM_UPPER(i, side) ((i / PARTS & (side)) ? i - (side) * PARTS + LANE_COUNT : i)
#define FROM_LOWER(i, side) ((i / PARTS & (side)) ? i + LANE_COUNT : i + (side) * PARTS)
#define SWAP_CORNERS(side)                                                                      \
    UNROLLED for (int n = 0; n + side < STRIP_LINES; n++) if (!(n & side)) {                    \
        const Vector upper = rows[n], lower = rows[n + side];                                   \
        rows[n] = SHUFFLED(upper, lower, LANE_COUNT, FROM_UPPER, side % STRIP_LINES);           \
        rows[n + side] = SHUFFLED(upper, lower, LANE_COUNT, FROM_LOWER, side % STRIP_LINES);    \
    }

INLINE void OWN(transpose)(Vector *rows) {
    SWAP_CORNERS(1) SWAP_CORNERS(2) SWAP_CORNERS(4) SWAP_CORNERS(8)
}

INLINE bool OWN(is_strip_a_run)(const Word *lines, Word count) {
    return count >= STRIP_LINES ? is_run(lines, STRIP_LINES, ITEM_BYTES) : is_run(lines, count, ITEM_BYTES);
}

// Packs some terms of a strip whose lines lie apart. Lines past `count` repeat the last one.
// It asks for the same terms of a later strip, which lies `lead` bytes further.
INLINE void OWN(gather_strip)(Vector *strip, const char *start, const Word *lines, Word count, const Word *terms, Word depth,
                              bool are_terms_a_run, bool conjugates, Word lead) {
    const char *sources[STRIP_LINES];
    UNROLLED for (int n = 0; n < STRIP_LINES; n++) sources[n] = start + lines[least(n, count - 1)];
    for (Word t = 0; t < depth;) {
        if (t + STRIP_LINES <= depth && (are_terms_a_run || is_run(terms + t, STRIP_LINES, ITEM_BYTES))) {
            Vector rows[STRIP_LINES];
            UNROLLED for (int n = 0; n < STRIP_LINES; n++) ask_for(sources[n] + terms[t] + lead), rows[n] = (Vector)load(sources[n] + terms[t]);
            OWN(transpose)(rows);
            UNROLLED for (int n = 0; n < STRIP_LINES; n++) strip[t++] = OWN(conjugated)(rows[n], conjugates);
        } else {
            Vector value;
            UNROLLED for (int n = 0; n < LANE_COUNT; n++) value[n] = ((const T *)(sources[n / PARTS] + terms[t]))[n % PARTS];
            strip[t++] = OWN(conjugated)(value, conjugates);
        }
    }
}

// Packs so many lines and terms of a block, whose offsets are on the desk, into strips that lie `pitch` vectors apart.
static void OWN(pack_block)(Vector *strips, Word pitch, Desk *desk, const char *start, Word count, Word depth,
                            bool along_terms, bool conjugates) {
    const Word *const lines = desk->lines, strip_count = (count + STRIP_LINES - 1) / STRIP_LINES;
    for (Word s = 0; s < strip_count; s++) desk->are_runs[s] = OWN(is_strip_a_run)(lines + s * STRIP_LINES, count - s * STRIP_LINES);
    const bool are_terms_a_run = is_run(desk->terms, depth, ITEM_BYTES);
    // The processor follows only a few streams through memory at once.
    const Word band = along_terms ? depth : STRIP_LINES > 8 ? STRIP_LINES : 8;
    for (Word first = 0; first < depth; first += band) {
        const Word *const terms = desk->terms + first, own_depth = least(band, depth - first);
        for (Word s = 0; s < strip_count; s++) {
            Vector *const strip = strips + s * pitch + first;
            const Word own = least(STRIP_LINES, count - s * STRIP_LINES);
            const char *const source = start + lines[s * STRIP_LINES];
            const Word lead = lines[least(s + STRIPS_AHEAD, strip_count - 1) * STRIP_LINES] - lines[s * STRIP_LINES];
            if (!desk->are_runs[s] || (along_terms && own == 1))
                OWN(gather_strip)(strip, start, lines + s * STRIP_LINES, own, terms, own_depth, are_terms_a_run, conjugates, lead);
            else if (own == STRIP_LINES)
                for (Word t = 0; t < own_depth; t++) strip[t] = OWN(conjugated)((Vector)load(source + terms[t]), conjugates);
            else
                for (Word t = 0; t < own_depth; t++)
                    strip[t] = OWN(conjugated)(LOAD_PART(source + terms[t], part_of(own * ITEM_BYTES)), conjugates);
        }
    }
}

// Packs the desk's pieces of lines and of terms, for one of the inputs.
static void OWN(pack)(Vector *strips, const Errand *errand, Desk *desk, int tensor) {
    const int kind = tensor == A ? ROW_KIND : COLUMN_KIND;
    const Pieces *const lines = &desk->pieces[kind], *const terms = &desk->pieces[TERM_KIND];
    for (const Span *own = lines->at; own < lines->at + lines->count; own++) {
        Vector *target = strips;
        for (const Span *summed = terms->at; summed < terms->at + terms->count; target += summed++->count) {
            const Block block = block_of(errand, tensor, own->group, summed->group);
            if (is_hole(block)) {
                for (Word s = 0; s * STRIP_LINES < own->count; s++)
                    memset(target + s * terms->lines, 0, (size_t)summed->count * sizeof(Vector));
                continue;
            }
            lay_out(desk->lines, errand, block, kind, *own);
            lay_out(desk->terms, errand, block, TERM_KIND, *summed);
            OWN(pack_block)(target, terms->lines, desk, start_in_batch(errand, tensor, block), own->count, summed->count,
                            errand->table->along_terms[tensor], errand->table->is_conjugated[tensor]);
        }
        strips += padded(own->count, STRIP_LINES) / STRIP_LINES * terms->lines;
    }
}

INLINE Outlet OWN(outlet_of)(char *start, const Word *rows, Word count, const Word *columns) {
    const bool lie_together = OWN(is_strip_a_run)(rows, count);
    return (Outlet){start, start + rows[count - 1], rows, columns, count, lie_together, lie_together && count == STRIP_LINES};
}

// Fills the outlets of the desk's rows, for a piece of the columns.
static void OWN(find_outlets)(const Errand *errand, Desk *desk, Span columns) {
    const Pieces *const pieces = &desk->pieces[ROW_KIND];
    Outlet *outlet = desk->outlets;
    Word *rows = desk->lines;
    for (Word p = 0; p < pieces->count; rows += pieces->at[p++].count) {
        const Span own = pieces->at[p];
        const Block block = block_of(errand, OUT, own.group, columns.group);
        char *const start = start_in_batch(errand, OUT, block);
        lay_out(rows, errand, block, ROW_KIND, own);
        lay_out(desk->columns[p], errand, block, COLUMN_KIND, columns);
        for (Word c = columns.count; c % STRIP_LINES; c++) desk->columns[p][c] = desk->columns[p][c - 1];
        for (Word first = 0; first < own.count; first += STRIP_LINES)
            *outlet++ = OWN(outlet_of)(start, rows + first, least(STRIP_LINES, own.count - first), desk->columns[p]);
    }
}

// How sums become results.
typedef struct {
    T alpha[PARTS], beta[PARTS];
    bool has_alpha, reads_out, has_beta;
} OWN(Finish);

static OWN(Finish) OWN(finish_of)(const Grouped *table, const char *scalars) {
    OWN(Finish) finish = {.has_alpha = table->scaling != UNSCALED, .has_beta = table->scaling == ALPHA_AND_BETA};
    if (finish.has_alpha) memcpy(finish.alpha, scalars, ITEM_BYTES), memcpy(finish.beta, scalars + ITEM_BYTES, ITEM_BYTES);
    finish.reads_out = finish.has_beta;
    return finish;
}

INLINE Vector OWN(finished)(const OWN(Finish) *finish, Vector value, Vector old) {
    if (finish->has_alpha) value = OWN(scaled)(value, finish->alpha);
    return finish->reads_out ? value + (finish->has_beta ? OWN(scaled)(old, finish->beta) : old) : value;
}

// Writes a strip's values for so many columns, from `first` on.
static void OWN(put_strip)(const Outlet *outlet, const Vector *values, Word first, Word count, const OWN(Finish) *finish) {
    const Word *const columns = outlet->columns + first, lines = outlet->count;
    char *const start = outlet->start, *const target = start + outlet->rows[0];
    const Vector none = {0};
    if (outlet->is_whole && !finish->has_alpha && !finish->reads_out) {
        for (Word c = 0; c < count; c++) store(target + columns[c], (Bytes)values[c]);
    } else if (VECTOR_BYTES == 64 ? outlet->is_run : outlet->is_whole) {  // Narrower masked stores are slow on AMD.
        const Part part = part_of(lines * ITEM_BYTES);
        for (Word c = 0; c < count; c++) {
            const Vector old = finish->reads_out ? LOAD_PART(target + columns[c], part) : none;
            store_part(target + columns[c], (Bytes)OWN(finished)(finish, values[c], old), part, T_BYTES);
        }
    } else {
        // Lines past the end repeat the last one. They are written first, so that its own value stays.
        char *targets[STRIP_LINES];
        UNROLLED for (int n = 0; n < STRIP_LINES; n++) targets[n] = start + outlet->rows[least(n, lines - 1)];
        for (Word c = 0; c < count; c++) {
            const Word column = columns[c];
            Vector value = none;
            if (finish->reads_out)
                UNROLLED for (int n = 0; n < LANE_COUNT; n++) value[n] = ((const T *)(targets[n / PARTS] + column))[n % PARTS];
            value = OWN(finished)(finish, values[c], value);
            UNROLLED for (int n = LANE_COUNT - 1; n >= 0; n--) ((T *)(targets[n / PARTS] + column))[n % PARTS] = value[n];
        }
    }
}
