// The three loops that multiply, for one arithmetic. instruction_set.h includes this once for each, having defined:
//   NAME, and TEXT for Python     T, the type of a lane, and T_BYTES     PARTS, which is 2 for complex numbers
//   COMBINE, REDUCE, its IDENTITY, and MULTIPLY_ADD if the two are one instruction
//   IS_TUNED, for tiles of every shape; they take long to compile

#define OWN(name) JOINED(name##_, NAME)
#define Vector OWN(Vector)
#define Total OWN(Total)
typedef VECTOR_OF(T, VECTOR_BYTES) Vector;
#define LANE_COUNT JOINED(LANES_OF_, T_BYTES)
#define SPREAD(value) ((T)(value) - (Vector){0})
#define LOAD_PART(source, part) ((Vector)load_part(source, part, T_BYTES))
#define LANE_XOR(i, distance) (i ^ (distance) % LANE_COUNT)
#define LANE_OF_PAIR(i, which) (i / 2 * 2 + which)
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(a, b, total) REDUCE(total, COMBINE(a, b))
#endif

// A complex total keeps the products with b's real parts apart from those with its imaginary parts until the end.
typedef struct {
    Vector parts[PARTS];
} Total;

INLINE Total OWN(no_terms)(void) {
    Total total;
    UNROLLED for (int part = 0; part < PARTS; part++) total.parts[part] = SPREAD(IDENTITY);
    return total;
}

#if PARTS == 2
#define ALTERNATING(i, odd) (i % 2 ? odd : -(odd))
INLINE Vector OWN(times_i)(Vector value, T sign) {
    return SHUFFLED(value, value, LANE_COUNT, LANE_XOR, 1) *
           ((Vector){JOINED(EACH_, LANE_COUNT)(ALTERNATING, 1, 0)} * sign);
}

// conj(a) b is conj(a conj(b)).
INLINE Vector OWN(value_of)(Total total, const Step *step) {
    const Vector value =
        total.parts[0] + OWN(times_i)(total.parts[1], step->is_conjugated[A] == step->is_conjugated[B] ? 1 : -1);
    return step->is_conjugated[A] ? value * (Vector){JOINED(EACH_, LANE_COUNT)(ALTERNATING, -1, 0)} : value;
}

INLINE Total OWN(add_term)(Total total, Vector a, Vector b) {
    total.parts[0] = MULTIPLY_ADD(a, SHUFFLED(b, b, LANE_COUNT, LANE_OF_PAIR, 0), total.parts[0]);
    total.parts[1] = MULTIPLY_ADD(a, SHUFFLED(b, b, LANE_COUNT, LANE_OF_PAIR, 1), total.parts[1]);
    return total;
}

INLINE Vector OWN(scaled)(Vector value, const T *scalar) {
    return MULTIPLY_ADD(OWN(times_i)(value, 1), SPREAD(scalar[1]), value * scalar[0]);
}
#else
INLINE Vector OWN(value_of)(Total total, const Step *step) { return (void)step, total.parts[0]; }
INLINE Total OWN(add_term)(Total total, Vector a, Vector b) { return (Total){{MULTIPLY_ADD(a, b, total.parts[0])}}; }
INLINE Vector OWN(scaled)(Vector value, const T *scalar) { return COMBINE(value, SPREAD(*scalar)); }
#endif

INLINE void OWN(put)(char *target, Vector value, Part part, bool accumulates) {
    if (accumulates) value = REDUCE(LOAD_PART(target, part), value);
    store_part(target, (Bytes)value, part, T_BYTES);
}

static void OWN(scale)(char *values, const char *former, Word bytes, const char *scalars) {
    T own[2 * PARTS];
    memcpy(own, scalars, sizeof own);
    for (Word n = 0; n < bytes; n += VECTOR_BYTES) {
        Vector value = OWN(scaled)((Vector)load(values + n), own);
        if (former) value = REDUCE(value, OWN(scaled)((Vector)load(former + n), own + PARTS));
        store(values + n, (Bytes)value);
    }
}

// Tiles: up to three vectors of a, times single elements of b for several columns, summed in registers.
#define MOST_COLUMNS (TILE_COLUMNS / PARTS / (IS_TUNED ? 1 : 2))

INLINE void OWN(tile)(const Product *product, const char *a, const char *b, char *out, const Place *vectors,
                      const Place *columns, const int height, const int width, const bool is_whole) {
    const char *rows[3], *factors[MOST_COLUMNS];
    Part parts[3];
    Total totals[3][MOST_COLUMNS];
    UNROLLED for (int v = 0; v < height; v++) {
        rows[v] = a + vectors[v].at[A];
        if (!is_whole) parts[v] = part_of(vectors[v].bytes);
    }
    UNROLLED for (int c = 0; c < width; c++) {
        factors[c] = b + columns[c].at[B];
        UNROLLED for (int v = 0; v < height; v++) {
            totals[v][c] = OWN(no_terms)();
            __builtin_prefetch(out + columns[c].at[OUT] + vectors[v].at[OUT] + VECTOR_BYTES - 1, 1);
        }
    }
    const Pair *term = product->tables[TERMS].entries, *const end = term + product->tables[TERMS].count;
    do {
        Vector loaded[3];
        Word in_a = term->first, in_b = term->second;
        UNROLLED for (int v = 0; v < height; v++) {
            loaded[v] = is_whole ? (Vector)load(rows[v] + in_a) : LOAD_PART(rows[v] + in_a, parts[v]);
            if (VECTOR_BYTES == LINE_BYTES || (!is_whole && v != 1))
                __builtin_prefetch(rows[v] + in_a + 6 * LINE_BYTES);
        }
        UNROLLED for (int c = 0; c < width; c++)
            UNROLLED for (int part = 0; part < PARTS; part++) {
                const Vector factor = SPREAD(((const T *)(factors[c] + in_b))[part]);
                UNROLLED for (int v = 0; v < height; v++)
                    totals[v][c].parts[part] = MULTIPLY_ADD(loaded[v], factor, totals[v][c].parts[part]);
            }
#ifdef IS_FINAL
        if ((end - term) % 16 == 0) {
            Vector all = totals[0][0].parts[0] | (Vector)~first_bytes(vectors[0].bytes);
            UNROLLED for (int n = 1; n < height * width; n++)
                all &= totals[n / width][n % width].parts[0] | (Vector)~first_bytes(vectors[n / width].bytes);
            if (IS_FINAL(all)) break;
        }
#endif
    } while (++term < end);
    const bool accumulates = product->accumulates;
    const Step *const step = product->step;
    Word places[3];
    UNROLLED for (int v = 0; v < height; v++) places[v] = vectors[v].at[OUT], parts[v] = part_of(vectors[v].bytes);
    UNROLLED for (int c = 0; c < width; c++) {
        char *column = out + columns[c].at[OUT];
        UNROLLED for (int v = 0; v < height; v++)
            OWN(put)(column + places[v], OWN(value_of)(totals[v][c], step), parts[v], accumulates);
    }
}

#define DEFINE_TILE(name, height, width, is_whole)                                                               \
    static void OWN(name)(const Product *product, const char *a, const char *b, char *out, const Place *vectors, \
                          const Place *columns) {                                                                \
        OWN(tile)(product, a, b, out, vectors, columns, height, width, is_whole);                                \
    }
#define DEFINE_TILES(name, width)          \
    DEFINE_TILE(name##_1, 1, width, false) \
    DEFINE_TILE(name##_2, 2, width, false) \
    DEFINE_TILE(name##_3, 3, width, false)
#define LIST_TILES(name) {OWN(name##_1), OWN(name##_2), OWN(name##_3)}

// Each of the first lists has half the columns of the one before.
#if IS_TUNED
DEFINE_TILE(whole_tile, 3, MOST_COLUMNS, true)
DEFINE_TILES(wide_tile, MOST_COLUMNS)
DEFINE_TILES(narrow_tile, 1)
#if MOST_COLUMNS > 2
DEFINE_TILES(half_tile, MOST_COLUMNS / 2)
#endif
#if MOST_COLUMNS > 4
DEFINE_TILES(quarter_tile, MOST_COLUMNS / 4)
#endif
static Tile *const OWN(tile_list)[][3] = {
    LIST_TILES(wide_tile),
#if MOST_COLUMNS > 2
    LIST_TILES(half_tile),
#endif
#if MOST_COLUMNS > 4
    LIST_TILES(quarter_tile),
#endif
    LIST_TILES(narrow_tile),
};
#else
DEFINE_TILE(wide_tile, 3, MOST_COLUMNS, false)
DEFINE_TILE(flat_tile, 1, MOST_COLUMNS, false)
DEFINE_TILE(narrow_tile, 1, 1, false)
#endif

// Runs the largest tile that fits, or several that cover as much, and gives its width.
INLINE Word OWN(run_tile)(const Product *product, const char *a, const char *b, char *out, const Place *vectors,
                          const Place *columns, Word height, Word columns_left) {
#if IS_TUNED
    int halvings = 0;
    while (MOST_COLUMNS >> halvings > columns_left) halvings++;
    const bool is_whole = !halvings && height == 3 && !product->step->streams_a &&
                          (product->step->slab_vectors ||
                           vectors[0].bytes + vectors[1].bytes + vectors[2].bytes == 3 * VECTOR_BYTES);
    (is_whole ? OWN(whole_tile) : OWN(tile_list)[halvings][height - 1])(product, a, b, out, vectors, columns);
    return MOST_COLUMNS >> halvings;
#else
    const bool is_wide = columns_left >= MOST_COLUMNS;
    if (is_wide && height == 3) OWN(wide_tile)(product, a, b, out, vectors, columns);
    else
        for (Word v = 0; v < height; v++)
            (is_wide ? OWN(flat_tile) : OWN(narrow_tile))(product, a, b, out, vectors + v, columns);
    return is_wide ? MOST_COLUMNS : 1;
#endif
}

// Each band of b's columns meets all the panels of a slab, while the next band is on its way.
static void OWN(tiles_on_slab)(const Product *product, const char *b, char *out, const Place *vectors, Word count) {
    const Place *const columns = product->tables[COLUMNS].entries;
    const Word column_count = product->tables[COLUMNS].count;
    Product packed = *product;
    packed.tables[TERMS] = product->panel_terms;
    Place places[MOST_SLAB_VECTORS];
    for (Word v = 0; v < count; v++) places[v] = vectors[v], places[v].at[A] = place_in_slab(product, v);
    for (Word first = 0; first < column_count; first += MOST_COLUMNS) {
        const Word last = least(first + MOST_COLUMNS, column_count);
        for (Word v = 0, height, ahead = last; v < count; v += height, ahead++) {
            height = next_height(count - v);
            if (ahead < least(last + MOST_COLUMNS, column_count)) prefetch_column(product, b + columns[ahead].at[B]);
            for (Word c = first; c < last;)
                c += OWN(run_tile)(&packed, product->panels, b, out, places + v, columns + c, height, last - c);
        }
    }
}

static void OWN(tiles_on_panels)(const Product *product, const char *a, const char *b, char *out) {
    const Place *const vectors = product->tables[VECTORS].entries, *outer = product->tables[OUTER].entries;
    const Word vector_count = product->tables[VECTORS].count, most = product->step->slab_vectors;
    // Slabs are of one size, since a short last one would read all of b for little.
    const Word slabs = (vector_count - 1) / most + 1;
    const Word size = ((vector_count - 1) / (slabs * TILE_HEIGHT) + 1) * TILE_HEIGHT;
    for (const Place *const end = outer + product->tables[OUTER].count; outer < end; outer++)
        for (Word v = 0; v < vector_count; v += size) {
            const Word count = least(size, vector_count - v);
            pack_slab(product, a + outer->at[A], vectors + v, count);
            OWN(tiles_on_slab)(product, b + outer->at[B], out + outer->at[OUT], vectors + v, count);
        }
}

static void OWN(tiles)(const Product *product, const char *a, const char *b, char *out) {
    const Place *const vectors = product->tables[VECTORS].entries, *const columns = product->tables[COLUMNS].entries;
    const Word vector_count = product->tables[VECTORS].count, column_count = product->tables[COLUMNS].count;
    const Word band = product->step->columns_are_inner ? column_count : MOST_COLUMNS;
    const Place *outer = product->tables[OUTER].entries;
    for (const Place *const end = outer + product->tables[OUTER].count; outer < end; outer++)
        for (Word first = 0; first < column_count; first += band)
            for (Word v = 0, height; v < vector_count; v += height) {
                height = next_height(vector_count - v);
                for (Word c = first, last = least(first + band, column_count); c < last;)
                    c += OWN(run_tile)(product, a + outer->at[A], b + outer->at[B], out + outer->at[OUT], vectors + v,
                                       columns + c, height, last - c);
            }
}

// Lanes: vectors of a times vectors of b, each lane for a result of its own.
INLINE void OWN(lane_group)(const Product *product, const char *a, const char *b, char *out, const Place *vectors,
                            const int count) {
    const char *firsts[GROUP], *seconds[GROUP];
    Part parts[GROUP];
    Total totals[GROUP];
    UNROLLED for (int v = 0; v < count; v++) {
        firsts[v] = a + vectors[v].at[A], seconds[v] = b + vectors[v].at[B];
        parts[v] = part_of(vectors[v].bytes), totals[v] = OWN(no_terms)();
    }
    const Pair *term = product->tables[TERMS].entries, *const end = term + product->tables[TERMS].count;
    do {
        UNROLLED for (int v = 0; v < count; v++)
            totals[v] = OWN(add_term)(totals[v], LOAD_PART(firsts[v] + term->first, parts[v]),
                                      LOAD_PART(seconds[v] + term->second, parts[v]));
    } while (++term < end);
    UNROLLED for (int v = 0; v < count; v++)
        OWN(put)(out + vectors[v].at[OUT], OWN(value_of)(totals[v], product->step), parts[v], product->accumulates);
}

static void OWN(lanes)(const Product *product, const char *a, const char *b, char *out) {
    const Place *const vectors = product->tables[VECTORS].entries, *outer = product->tables[OUTER].entries;
    const Word count = product->tables[VECTORS].count;
    for (const Place *const end = outer + product->tables[OUTER].count; outer < end; outer++) {
        Word v = 0;
        for (; IS_TUNED && v + GROUP <= count; v += GROUP)
            OWN(lane_group)(product, a + outer->at[A], b + outer->at[B], out + outer->at[OUT], vectors + v, GROUP);
        for (; v < count; v++)
            OWN(lane_group)(product, a + outer->at[A], b + outer->at[B], out + outer->at[OUT], vectors + v, 1);
    }
}

// Dots: vectors along the sum, whose lanes are added pairwise at the end.
INLINE Vector OWN(across_lanes)(Vector value) {
#if T_BYTES == 1
    for (int n = 1; n < VECTOR_BYTES; n++) value[0] = REDUCE(value[0], value[n]);
#else
#define FOLD(distance)                              \
    if (distance < LANE_COUNT && distance >= PARTS) \
        value = REDUCE(value, SHUFFLED(value, value, LANE_COUNT, LANE_XOR, distance));
    FOLD(8)
    FOLD(4)
    FOLD(2)
    FOLD(1)
#endif
    return value;
}

INLINE void OWN(dot_group)(const Product *product, const char *a, const char *b, char *out, const Place *results,
                           const int count) {
    const char *firsts[GROUP], *seconds[GROUP];
    Total totals[GROUP];
    UNROLLED for (int r = 0; r < count; r++)
        firsts[r] = a + results[r].at[A], seconds[r] = b + results[r].at[B], totals[r] = OWN(no_terms)();
    const Place *vector = product->tables[VECTORS].entries, *const end = vector + product->tables[VECTORS].count;
    do {
        const Part part = part_of(vector->bytes);
        UNROLLED for (int r = 0; r < count; r++) {
            __builtin_prefetch(firsts[r] + vector->at[A] + 16 * LINE_BYTES);
            __builtin_prefetch(seconds[r] + vector->at[B] + 16 * LINE_BYTES);
            const Total added = OWN(add_term)(totals[r], LOAD_PART(firsts[r] + vector->at[A], part),
                                              LOAD_PART(seconds[r] + vector->at[B], part));
            // Lanes beyond the end hold zeros, which only a sum can ignore.
            if ((T)(IDENTITY) == 0) totals[r] = added;
            else totals[r].parts[0] = CHOSEN(first_bytes(vector->bytes), added.parts[0], totals[r].parts[0]);
        }
    } while (++vector < end);
    UNROLLED for (int r = 0; r < count; r++) {
        Vector value = OWN(across_lanes)(OWN(value_of)(totals[r], product->step));
        T *result = (T *)(out + results[r].at[OUT]);
        if (product->accumulates) value = REDUCE(((Vector){result[0], result[PARTS - 1]}), value);
        UNROLLED for (int part = 0; part < PARTS; part++) result[part] = value[part];
    }
}

static void OWN(dots)(const Product *product, const char *a, const char *b, char *out) {
    const Place *const results = product->tables[OUTER].entries;
    const Word count = product->tables[OUTER].count;
    Word r = 0;
    for (; IS_TUNED && r + GROUP <= count; r += GROUP) OWN(dot_group)(product, a, b, out, results + r, GROUP);
    for (; r < count; r++) OWN(dot_group)(product, a, b, out, results + r, 1);
}

static const Arithmetic OWN(arithmetic) = {TEXT, OWN(tiles), OWN(tiles_on_panels), OWN(lanes), OWN(dots), OWN(scale)};

#undef NAME
#undef TEXT
#undef PARTS
#undef COMBINE
#undef REDUCE
#undef IDENTITY
#undef MULTIPLY_ADD
#undef IS_TUNED
#undef IS_FINAL
