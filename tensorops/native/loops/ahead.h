// Tiles use b and out in no order that the processor could foresee. So while they work on one box, the lines of the
// next are asked for, a few at a time and in the order of memory.

enum { LINES_IN_A_BURST = 32 };

typedef struct {
    const Footprint *footprints;
    const char *boxes[TENSORS];  // NULL where there is nothing to ask for
    Word tensor, run, offset;    // of the next line
    float owed_lines, lines_per_result;
} Ahead;

static Ahead begin_ahead(const Product *product, const char *b, const char *out) {
    Ahead ahead = {.footprints = product->footprints, .tensor = B};
    for (int t = B; t < TENSORS; t++) {
        const Footprint *const own = &product->footprints[t];
        if (!product->leads[t] || !own->runs.count) continue;
        ahead.boxes[t] = (t == B ? b : out) + product->leads[t];
        ahead.lines_per_result += (float)(own->runs.count * (own->run_bytes / LINE_BYTES + 2));
    }
    const Table *const tables = product->tables;
    ahead.lines_per_result /= (float)(tables[VECTORS].count * tables[COLUMNS].count * tables[OUTER].count);
    return ahead;
}

static void ask_for_owed_lines(Ahead *ahead) {
    Word owed = (Word)ahead->owed_lines;
    ahead->owed_lines -= (float)owed;
    for (; ahead->tensor < TENSORS; ahead->tensor++, ahead->run = 0) {
        const char *const box = ahead->boxes[ahead->tensor];
        const Footprint *const own = &ahead->footprints[ahead->tensor];
        for (; box && ahead->run < own->runs.count; ahead->run++, ahead->offset = 0) {
            const char *const run = box + ((const Word *)own->runs.entries)[ahead->run];
            const Word end = own->run_bytes + (Word)((uintptr_t)run % LINE_BYTES);
            for (; ahead->offset < end; ahead->offset += LINE_BYTES) {
                if (!owed--) return;
                ask_for(run + ahead->offset);
            }
        }
    }
}

// After so many vectors of results.
INLINE void keep_ahead(Ahead *ahead, Word results) {
    if (ahead->lines_per_result == 0) return;
    if ((ahead->owed_lines += (float)results * ahead->lines_per_result) >= LINES_IN_A_BURST) ask_for_owed_lines(ahead);
}
