// Dots: vectors along the sum, whose lanes are added pairwise at the end.
// products.h includes this once for each arithmetic.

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
                           const int count, const bool shares_second) {
    const char *firsts[GROUP], *seconds[GROUP];
    const Word first_lead = product->leads[A], second_lead = product->leads[B];
    Total totals[GROUP];
    UNROLLED for (int r = 0; r < count; r++) {
        firsts[r] = a + results[r].at[A], seconds[r] = b + results[shares_second ? 0 : r].at[B];
        totals[r] = OWN(no_terms)();
    }
    const Place *vector = product->tables[VECTORS].entries, *const end = vector + product->tables[VECTORS].count;
    do {
        const Part part = part_of(vector->bytes);
        UNROLLED for (int r = 0; r < count; r++) {
            ask_for(firsts[r] + vector->at[A] + first_lead);
            if (!shares_second || !r) ask_for(seconds[r] + vector->at[B] + second_lead);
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
    for (; IS_TUNED && r + GROUP <= count; r += GROUP) {
        // The rows of a matrix-vector product all meet the same vector, which is then loaded once.
        bool shares_second = true;
        for (int n = 1; n < GROUP; n++) shares_second &= results[r + n].at[B] == results[r].at[B];
        if (shares_second) OWN(dot_group)(product, a, b, out, results + r, GROUP, true);
        else OWN(dot_group)(product, a, b, out, results + r, GROUP, false);
    }
    for (; r < count; r++) OWN(dot_group)(product, a, b, out, results + r, 1, false);
}
