// Tiles: up to three vectors of a, times single elements of b for several columns, summed in registers.
// products.h includes this once for each arithmetic.

#define MOST_COLUMNS (TILE_COLUMNS / PARTS / (IS_TUNED ? 1 : 2))

// A tile that `is_whole` reads whole vectors of a, from the cache. The others mask their loads, and ask ahead.
INLINE void OWN(tile)(const Product *product, const char *a, const char *b, char *out, const Place *vectors,
                      const Place *columns, const int height, const int width, const bool is_whole) {
    const char *rows[TILE_HEIGHT], *factors[MOST_COLUMNS];
    const Word lead = product->leads[A];
    Part parts[TILE_HEIGHT];
    Total totals[TILE_HEIGHT][MOST_COLUMNS];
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
        Vector loaded[TILE_HEIGHT];
        Word in_a = term->first, in_b = term->second;
        UNROLLED for (int v = 0; v < height; v++) {
            loaded[v] = is_whole ? (Vector)load(rows[v] + in_a) : LOAD_PART(rows[v] + in_a, parts[v]);
            if (!is_whole && (VECTOR_BYTES == LINE_BYTES || v != 1)) ask_for(rows[v] + in_a + lead);
            if (is_whole && VECTOR_BYTES == LINE_BYTES) __builtin_prefetch(rows[v] + in_a + 6 * LINE_BYTES);
        }
        UNROLLED for (int c = 0; c < width; c++)
            UNROLLED for (int part = 0; part < PARTS; part++) {
                const Vector factor = SPREAD(((const T *)(factors[c] + in_b))[part]);
                UNROLLED for (int v = 0; v < height; v++)
                    totals[v][c].parts[part] = MULTIPLY_ADD(loaded[v], factor, totals[v][c].parts[part]);
            }
#ifdef IS_FINAL  // Booleans stop early once every total is true.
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
    Word places[TILE_HEIGHT];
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
static Tile *const OWN(tile_list)[][TILE_HEIGHT] = {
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
    const bool is_whole = !halvings && height == TILE_HEIGHT && !product->step->streams_a &&
                          (product->step->slab_vectors ||
                           vectors[0].bytes + vectors[1].bytes + vectors[2].bytes == 3 * VECTOR_BYTES);
    (is_whole ? OWN(whole_tile) : OWN(tile_list)[halvings][height - 1])(product, a, b, out, vectors, columns);
    return MOST_COLUMNS >> halvings;
#else
    const bool is_wide = columns_left >= MOST_COLUMNS;
    if (is_wide && height == TILE_HEIGHT) OWN(wide_tile)(product, a, b, out, vectors, columns);
    else
        for (Word v = 0; v < height; v++)
            (is_wide ? OWN(flat_tile) : OWN(narrow_tile))(product, a, b, out, vectors + v, columns);
    return is_wide ? MOST_COLUMNS : 1;
#endif
}

// Each band of b's columns meets all the panels of a slab, while the next band is on its way.
static void OWN(tiles_on_slab)(const Product *product, const char *b, char *out, const Place *vectors, Word count,
                               Ahead *ahead) {
    const Place *const columns = product->tables[COLUMNS].entries;
    const Word column_count = product->tables[COLUMNS].count;
    Product packed = *product;
    packed.tables[TERMS] = product->panel_terms;
    packed.leads[A] = 0;
    Place places[MOST_SLAB_VECTORS];
    for (Word v = 0; v < count; v++) places[v] = vectors[v], places[v].at[A] = place_in_slab(product, v);
    for (Word first = 0; first < column_count; first += MOST_COLUMNS) {
        const Word last = least(first + MOST_COLUMNS, column_count);
        for (Word v = 0, height, later = last; v < count; v += height, later++) {
            height = next_height(count - v);
            if (later < least(last + MOST_COLUMNS, column_count)) ask_for_column(product, b + columns[later].at[B]);
            keep_ahead(ahead, height * (last - first));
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
    Ahead ahead = begin_ahead(product, b, out);
    for (const Place *const end = outer + product->tables[OUTER].count; outer < end; outer++)
        for (Word v = 0; v < vector_count; v += size) {
            const Word count = least(size, vector_count - v);
            pack_slab(product, a + outer->at[A], vectors + v, count);
            OWN(tiles_on_slab)(product, b + outer->at[B], out + outer->at[OUT], vectors + v, count, &ahead);
        }
}

// A matrix times one column. Many vectors that lie side by side make one tall tile, which reads long stretches.
INLINE void OWN(tall_tile)(const Product *product, const char *a, const char *b, char *out) {
    const Word lead = product->leads[A];
    Total totals[TALL_HEIGHT / PARTS];
    UNROLLED for (int v = 0; v < TALL_HEIGHT / PARTS; v++) totals[v] = OWN(no_terms)();
    const Pair *term = product->tables[TERMS].entries, *const end = term + product->tables[TERMS].count;
    do {
        UNROLLED for (int v = 0; v < TALL_HEIGHT / PARTS; v++) {
            const char *const source = a + term->first + v * VECTOR_BYTES;
            if (v * VECTOR_BYTES % LINE_BYTES == 0) ask_for(source + lead);
            UNROLLED for (int part = 0; part < PARTS; part++) {
                const Vector factor = SPREAD(((const T *)(b + term->second))[part]);
                totals[v].parts[part] = MULTIPLY_ADD((Vector)load(source), factor, totals[v].parts[part]);
            }
        }
    } while (++term < end);
    const bool accumulates = product->accumulates;
    const Step *const step = product->step;
    UNROLLED for (int v = 0; v < TALL_HEIGHT / PARTS; v++)
        OWN(put)(out + v * VECTOR_BYTES, OWN(value_of)(totals[v], step), part_of(VECTOR_BYTES), accumulates);
}

static void OWN(tall_tiles)(const Product *product, const char *a, const char *b, char *out) {
    const Place *const columns = product->tables[COLUMNS].entries, *run = product->tables[VECTORS].entries;
    const Word count = product->run_vectors, tall = TALL_HEIGHT / PARTS;
    for (const Place *const end = run + product->tables[VECTORS].count; run < end; run += count) {
        Word v = 0;
        for (; v + tall < count; v += tall) OWN(tall_tile)(product, a + run[v].at[A], b, out + run[v].at[OUT]);
        for (; v < count; v += next_height(count - v))
            OWN(run_tile)(product, a, b, out, run + v, columns, next_height(count - v), 1);
    }
}

#include "shallow.h"

// The inner loop runs over the smaller operand, which then stays in the first-level cache.
static void OWN(tiles)(const Product *product, const char *a, const char *b, char *out) {
    const Place *const vectors = product->tables[VECTORS].entries, *const columns = product->tables[COLUMNS].entries;
    const Word vector_count = product->tables[VECTORS].count, column_count = product->tables[COLUMNS].count;
    const bool is_shallow = OWN(is_shallow)(product);
    const Word band = product->step->columns_are_inner || is_shallow ? column_count : MOST_COLUMNS;
    const Place *outer = product->tables[OUTER].entries;
    Ahead ahead = begin_ahead(product, b, out);
    const bool is_tall = IS_TUNED && column_count == 1 && product->run_vectors > TALL_HEIGHT;
    for (const Place *const end = outer + product->tables[OUTER].count; outer < end; outer++) {
        if (is_tall) OWN(tall_tiles)(product, a + outer->at[A], b + outer->at[B], out + outer->at[OUT]);
        for (Word first = 0; !is_tall && first < column_count; first += band)
            for (Word v = 0, height; v < vector_count; v += height) {
                if (is_shallow)
                    v += OWN(shallow_tiles)(product, a + outer->at[A], b + outer->at[B], out + outer->at[OUT], vectors + v, vector_count - v);
                if (v == vector_count) break;
                height = next_height(vector_count - v);
                for (Word c = first, last = least(first + band, column_count), width; c < last; c += width) {
                    width = OWN(run_tile)(product, a + outer->at[A], b + outer->at[B], out + outer->at[OUT],
                                          vectors + v, columns + c, height, last - c);
                    keep_ahead(&ahead, height * width);
                }
            }
    }
}
