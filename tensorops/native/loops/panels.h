// Panels: a's vectors in the very order in which tiles read them, so that they come from the cache as one stream.
// A panel has one tile's vectors for every term. A slab is as many panels as stay in the second-level cache.

INLINE Word panel_bytes(const Product *product) { return product->tables[TERMS].count * TILE_HEIGHT * VECTOR_BYTES; }

INLINE Word place_in_slab(const Product *product, Word vector) {
    return vector / TILE_HEIGHT * panel_bytes(product) + vector % TILE_HEIGHT * VECTOR_BYTES;
}

// Short vectors are filled up with zeros.
static void pack_slab(const Product *product, const char *a, const Place *vectors, Word count) {
    const Pair *const terms = product->tables[TERMS].entries;
    const Word depth = product->tables[TERMS].count, stride = panel_bytes(product);
    const Word terms_ahead = 1 + BYTES_AHEAD / (count * VECTOR_BYTES);
    const int lane_bytes = (int)product->step->itemsize;
    for (Word t = 0; t < depth; t++) {
        const char *const source = a + terms[t].first;
        const char *const later = a + terms[least(t + terms_ahead, depth - 1)].first;
        const char *const next = a + terms[least(t + 2, depth - 1)].first;  // for the first-level cache
        char *target = product->panels + t * TILE_HEIGHT * VECTOR_BYTES;
        for (Word first = 0; first < count; first += TILE_HEIGHT, target += stride)
            UNROLLED for (int v = 0; v < TILE_HEIGHT; v++) {
                if (first + v == count) break;
                const Place *vector = &vectors[first + v];
                ask_for(later + vector->at[A]);
                __builtin_prefetch(next + vector->at[A]);
                store(target + v * VECTOR_BYTES, load_part(source + vector->at[A], part_of(vector->bytes), lane_bytes));
            }
    }
}

// The terms of this column of b are taken to lie side by side.
INLINE void ask_for_column(const Product *product, const char *column) {
    const Pair *const terms = product->tables[TERMS].entries;
    const Word depth = product->tables[TERMS].count, step = LINE_BYTES >> __builtin_ctzll(product->step->itemsize);
    for (Word t = 0; t < depth; t += step) ask_for(column + terms[t].second);
    ask_for(column + terms[depth - 1].second);
}

// Two tiles of two vectors are quicker than one of three and one of one.
INLINE Word next_height(Word vectors_left) { return vectors_left == 4 ? 2 : least(TILE_HEIGHT, vectors_left); }
