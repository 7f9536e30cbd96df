// Shallow tiles: a sum of a few terms, as a gate or a rotation has. A tile's call and its set-up would then take longer
// than its arithmetic, so these tiles are whole and lie in one loop. tiles.h includes this once for each arithmetic.

INLINE void OWN(shallow_tile)(const Table *terms, const Step *step, const char *const *rows, const char *b, char *out,
                              const Word *places, const Place *columns, const int width) {
    Total totals[TILE_HEIGHT][2];
    UNROLLED for (int n = 0; n < TILE_HEIGHT * width; n++) totals[n / width][n % width] = OWN(no_terms)();
    const Pair *term = terms->entries, *const end = term + terms->count;
    do {
        Vector loaded[TILE_HEIGHT];
        UNROLLED for (int v = 0; v < TILE_HEIGHT; v++) loaded[v] = (Vector)load(rows[v] + term->first);
        UNROLLED for (int n = 0; n < width * PARTS; n++) {
            const Vector factor = SPREAD(((const T *)(b + columns[n / PARTS].at[B] + term->second))[n % PARTS]);
            UNROLLED for (int v = 0; v < TILE_HEIGHT; v++) {
                Vector *const total = &totals[v][n / PARTS].parts[n % PARTS];
                *total = MULTIPLY_ADD(loaded[v], factor, *total);
            }
        }
    } while (++term < end);
    UNROLLED for (int c = 0; c < width; c++) {
        char *const column = out + columns[c].at[OUT];
        UNROLLED for (int v = 0; v < TILE_HEIGHT; v++) store(column + places[v], (Bytes)OWN(value_of)(totals[v][c], step));
    }
}

// Runs the first tiles of a box, as long as their vectors are whole. Gives how many vectors it has done.
static Word OWN(shallow_tiles)(const Product *product, const char *a, const char *b, char *out, const Place *vectors, Word count) {
    static const Step plain = {.has_b = true};  // The compiler then knows that nothing is conjugated.
    const Table terms = product->tables[TERMS];
    const Place *const columns = product->tables[COLUMNS].entries;
    const Word column_count = product->tables[COLUMNS].count;
    Word v = 0;
    for (; v + TILE_HEIGHT <= count; v += TILE_HEIGHT) {
        const char *rows[TILE_HEIGHT];
        Word places[TILE_HEIGHT], bytes = 0, c = 0;
        UNROLLED for (int n = 0; n < TILE_HEIGHT; n++)
            rows[n] = a + vectors[v + n].at[A], places[n] = vectors[v + n].at[OUT], bytes += vectors[v + n].bytes;
        if (bytes < TILE_HEIGHT * VECTOR_BYTES) break;
        for (; c + 2 <= column_count; c += 2) OWN(shallow_tile)(&terms, &plain, rows, b, out, places, columns + c, 2);
        if (c < column_count) OWN(shallow_tile)(&terms, &plain, rows, b, out, places, columns + c, 1);
    }
    return v;
}

INLINE bool OWN(is_shallow)(const Product *product) {
    const Step *const step = product->step;
    const bool is_plain = step->has_b && !step->is_conjugated[A] && !step->is_conjugated[B] && !product->accumulates;
    return IS_TUNED && is_plain && product->tables[TERMS].count <= MOST_SHALLOW_TERMS &&
           product->tables[COLUMNS].count <= MOST_SHALLOW_COLUMNS * PARTS;
}
