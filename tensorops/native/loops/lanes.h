// Lanes: vectors of a times vectors of b, each lane for a result of its own.
// products.h includes this once for each arithmetic.

INLINE void OWN(lane_group)(const Product *product, const char *a, const char *b, char *out, const Place *vectors,
                            const int count) {
    const char *firsts[GROUP], *seconds[GROUP];
    const Word first_lead = product->leads[A], second_lead = product->leads[B];
    Part parts[GROUP];
    Total totals[GROUP];
    UNROLLED for (int v = 0; v < count; v++) {
        firsts[v] = a + vectors[v].at[A], seconds[v] = b + vectors[v].at[B];
        parts[v] = part_of(vectors[v].bytes), totals[v] = OWN(no_terms)();
        if (product->leads[OUT]) ask_for(out + vectors[v].at[OUT] + product->leads[OUT]);
    }
    const Pair *term = product->tables[TERMS].entries, *const end = term + product->tables[TERMS].count;
    do {
        if (first_lead) UNROLLED for (int v = 0; v < count; v++) ask_for(firsts[v] + term->first + first_lead);
        if (second_lead) UNROLLED for (int v = 0; v < count; v++) ask_for(seconds[v] + term->second + second_lead);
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
