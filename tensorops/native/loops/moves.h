// Copying a box, as runs or as square tiles that are transposed in registers. Only bits move.
// A last chunk or tile that would overhang is moved back to overlap the one before, so nothing needs a mask.

// From what outer entry o copies to what a later entry copies, which may be in the next box. It is 0 for a side that
// is in a near cache, and for long runs, which the processor follows by itself.
INLINE Pair lead_at(const Move *move, Word o, Word run_bytes, Word entries_ahead) {
    if (run_bytes > 4 * BYTES_AHEAD) return (Pair){0, 0};
    const Pair *const outer = move->outer.entries;
    const bool wraps = o + entries_ahead >= move->outer.count;
    const Pair later = outer[o + entries_ahead - wraps * move->outer.count];
    return (Pair){move->is_source_far * (later.first - outer[o].first + wraps * move->lead.first),
                  move->is_target_far * (later.second - outer[o].second + wraps * move->lead.second)};
}

INLINE Word entries_ahead_of(const Move *move) {
    return least(1 + BYTES_AHEAD / (move->along.count * move->across.count * move->run_bytes), move->outer.count);
}

INLINE void ask_for_both(const char *source, const char *target, Pair lead) {
    if (lead.first) ask_for(source + lead.first);
    if (lead.second) ask_for(target + lead.second);
}

INLINE void move_runs(const Move *move, const char *source, char *target, const size_t chunk, const bool is_one_chunk) {
    const Pair *const outer = move->outer.entries, *const runs = move->along.entries;
    const Word bytes = is_one_chunk ? (Word)chunk : move->run_bytes, last = bytes - (Word)chunk;
    const Word count = move->along.count, entries_ahead = entries_ahead_of(move);
    const bool has_lines = 2 * chunk == LINE_BYTES && !is_one_chunk;
    for (Word o = 0; o < move->outer.count; o++) {
        const Pair now = outer[o], lead = lead_at(move, o, bytes, entries_ahead);
        _Pragma("GCC unroll 2") for (Word r = 0; r < count; r++) {
            const char *const from = source + now.first + runs[r].first;
            char *const to = target + now.second + runs[r].second;
            for (Word i = 0; i < last; i += (Word)chunk) {
                if (has_lines && i % LINE_BYTES == 0) ask_for_both(from + i, to + i, lead);
                memcpy(to + i, from + i, chunk);
            }
            if (has_lines) ask_for_both(from + last, to + last, lead);
            if (chunk >= 8) ask_for_both(from + bytes - 1, to + bytes - 1, lead);
            memcpy(to + last, from + last, chunk);
        }
    }
}

// To zip two rows is to take units from them by turns. `half` is 0 for their first halves, and 1 for their second.
// This gives the source of lane i, when each span of so many lanes is zipped by itself.
#define ZIP(i, lanes, span, unit, half) \
    (i / span * span + half * span / 2 + i % span / (2 * unit) * unit + i % unit + i / unit % 2 * lanes)
// Shuffles are quickest within a group of 16 bytes, or of whole groups.
#define ZIP_WITHIN_GROUPS(i, half) ZIP(i, ROW_LANES, GROUP_LANES, 1, half)
#define ZIP_GROUPS(i, half) ZIP(i, ROW_LANES, ROW_LANES, GROUP_LANES, half)

// Zipping the first half of `count` rows with the second half, log2(count) times, transposes them.
#define TRANSPOSE_ROWS(lanes, first, stride, count, zip)                                        \
    UNROLLED for (int round = 0; round < __builtin_ctz(count); round++) {                       \
        Row zipped[lanes];                                                                      \
        UNROLLED for (int n = 0; n < count / 2; n++) {                                          \
            const Row a = rows[first + n * stride], b = rows[first + (n + count / 2) * stride]; \
            zipped[2 * n] = SHUFFLED(a, b, lanes, zip, 0);                                      \
            zipped[2 * n + 1] = SHUFFLED(a, b, lanes, zip, 1);                                  \
        }                                                                                       \
        UNROLLED for (int n = 0; n < count; n++) rows[first + n * stride] = zipped[n];          \
    }

// The square tiles of a box come in the order of whichever side lies in memory.
typedef struct {
    const char *source;  // of the box
    char *target;
    Word outer, along, across;  // the tile's first entries of those tables
} Square;

// To the first entry of the next tile. False if that is 0 again.
INLINE bool step_on(Word *first, Word count, const int lanes) {
    const bool has_more = *first + lanes < count;
    *first = has_more ? least(*first + lanes, count - lanes) : 0;
    return has_more;
}

// False if that is in the next box.
INLINE bool next_square(Square *square, const Move *move, const int lanes) {
    if (move->follows_source && step_on(&square->across, move->across.count, lanes)) return true;
    if (step_on(&square->along, move->along.count, lanes)) return true;
    if (!move->follows_source && step_on(&square->across, move->across.count, lanes)) return true;
    if (step_on(&square->outer, move->outer.count, 1)) return true;
    square->source += move->lead.first, square->target += move->lead.second;
    return false;
}

// For the lines that a tile's rows enter. They are `first` items into runs of `count`, and every second word of
// `starts` is where one of those begins.
INLINE void ask_for_rows(const char *base, const Word *starts, Word first, Word count, const int lanes,
                         const int size) {
    if (!first) UNROLLED for (int n = 0; n < lanes; n++) ask_for(base + starts[2 * n]);
    if (first * size % LINE_BYTES && first + lanes < count) return;
    base += least(first * size + LINE_BYTES, count * size) - 1;
    UNROLLED for (int n = 0; n < lanes; n++) ask_for(base + starts[2 * n]);
}

// Gives the square after this one.
INLINE Square ask_for_square(Square square, const Move *move, const int lanes, const int size) {
    const Pair outer = ((const Pair *)move->outer.entries)[square.outer];
    const Pair *const along = (const Pair *)move->along.entries + square.along;
    const Pair *const across = (const Pair *)move->across.entries + square.across;
    if (move->is_source_far)
        ask_for_rows(square.source + outer.first, &along->first, square.across, move->across.count, lanes, size);
    if (move->is_target_far)
        ask_for_rows(square.target + outer.second, &across->second, square.along, move->along.count, lanes, size);
    next_square(&square, move, lanes);
    return square;
}

// A tile's rows begin at along[n] in the source, and go to across[n] in the target.
#define DEFINE_TRANSPOSE(bits, lanes)                                                                                \
    static void transpose_##bits##_##lanes(const Move *given, const char *source, char *target) {                    \
        typedef VECTOR_OF(uint##bits##_t, bits / 8 * lanes) Row;                                                     \
        enum { ROW_LANES = lanes, GROUP_LANES = lanes < 128 / bits ? lanes : 128 / bits };                           \
        const int groups = lanes / GROUP_LANES;                                                                      \
        const Move move = *given;                                                                                    \
        const bool looks_ahead = sizeof(Row) >= 16 && lanes > 2 && (move.is_source_far || move.is_target_far);       \
        Square now = {source, target, 0, 0, 0}, later = now;                                                         \
        for (size_t n = 0; looks_ahead && n < BYTES_AHEAD / (lanes * sizeof(Row)); n++)                              \
            later = ask_for_square(later, &move, lanes, bits / 8);                                                   \
        do {                                                                                                         \
            if (looks_ahead) later = ask_for_square(later, &move, lanes, bits / 8);                                  \
            const Pair outer = ((const Pair *)move.outer.entries)[now.outer];                                        \
            const Pair *const along = (const Pair *)move.along.entries + now.along;                                  \
            const Pair *const across = (const Pair *)move.across.entries + now.across;                               \
            const char *const from = source + outer.first + now.across * (bits / 8);                                 \
            char *const to = target + outer.second + now.along * (bits / 8);                                         \
            Row rows[lanes];                                                                                         \
            UNROLLED for (int n = 0; n < lanes; n++) memcpy(&rows[n], from + along[n].first, sizeof(Row));           \
            UNROLLED for (int g = 0; g < groups; g++)                                                                \
                TRANSPOSE_ROWS(lanes, g * GROUP_LANES, 1, GROUP_LANES, ZIP_WITHIN_GROUPS)                            \
            UNROLLED for (int g = 0; g < GROUP_LANES; g++) TRANSPOSE_ROWS(lanes, g, GROUP_LANES, groups, ZIP_GROUPS) \
            UNROLLED for (int n = 0; n < lanes; n++) memcpy(to + across[n].second, &rows[n], sizeof(Row));           \
        } while (next_square(&now, &move, lanes));                                                                   \
    }

#define NARROW_TILES(X) X(8, 16) X(8, 8) X(8, 4) X(8, 2) X(16, 8) X(16, 4) X(16, 2) X(32, 4) X(32, 2) X(64, 2)
#if VECTOR_BYTES == 64
#define EACH_TILE(X) X(16, 16) X(32, 16) X(64, 8) X(32, 8) X(64, 4) NARROW_TILES(X)
#elif VECTOR_BYTES == 32
#define EACH_TILE(X) X(32, 8) X(64, 4) NARROW_TILES(X)
#else
#define EACH_TILE(X) NARROW_TILES(X)
#endif
EACH_TILE(DEFINE_TRANSPOSE)

// A few rows whose elements alternate on one side, as the colours of an image do. Vectors follow the long side.
// Lane i of vector j of the result is element `flat` of the vectors that were loaded, taken as one array.
#define DEFINE_WEAVE(bits, lanes)                                                                                      \
    INLINE void weave_##bits(const Move *move, const char *source, char *target, const int rows, const bool splits) {  \
        typedef VECTOR_OF(uint##bits##_t, bits / 8 * lanes) Row;                                                       \
        const Row lane = {JOINED(EACH_, lanes)(ITSELF, 0, 0)};                                                         \
        const Word last = ((splits ? move->along : move->across).count - lanes) * (bits / 8), step = sizeof(Row);      \
        const Word entries_ahead = entries_ahead_of(move);                                                             \
        const Pair *const starts = (splits ? move->across : move->along).entries, *outer = move->outer.entries;        \
        for (Word o = 0; o < move->outer.count; o++, outer++) {                                                        \
            const Pair lead = lead_at(move, o, (last + step) * rows, entries_ahead);                                   \
            const char *from[MOST_WOVEN_ROWS];                                                                         \
            char *to[MOST_WOVEN_ROWS];                                                                                 \
            UNROLLED for (int j = 0; j < rows; j++) {                                                                  \
                from[j] = source + outer->first + (splits ? j * step : starts[j].first);                               \
                to[j] = target + outer->second + (splits ? starts[j].second : j * step);                               \
            }                                                                                                          \
            for (Word next = 0; next < last + step; next += step) {                                                    \
                const Word read = least(next, last) * (splits ? rows : 1),                                             \
                           written = least(next, last) * (splits ? 1 : rows);                                          \
                UNROLLED for (int j = 0; j < rows; j++) ask_for_both(from[j] + read, to[j] + written, lead);           \
                Row loaded[MOST_WOVEN_ROWS];                                                                           \
                UNROLLED for (int j = 0; j < rows; j++) memcpy(&loaded[j], from[j] + read, sizeof(Row));               \
                UNROLLED for (int j = 0; j < rows; j++) {                                                              \
                    const Row own = lane + (uint##bits##_t)(j * lanes), count = lane - lane + (uint##bits##_t)rows;    \
                    const Row flat = splits ? lane * count + (uint##bits##_t)j : own % count * lanes + own / count;    \
                    Row value = PICKED(loaded[0], loaded[1], flat % (2 * lanes));                                      \
                    UNROLLED for (int k = 2; k < rows; k++)                                                            \
                        value =                                                                                        \
                            PICKED(value, loaded[k],                                                                   \
                                   lane + ((Row)(flat / lanes == (uint##bits##_t)k) & (lanes + flat % lanes - lane))); \
                    memcpy(to[j] + written, &value, sizeof(Row));                                                      \
                }                                                                                                      \
            }                                                                                                          \
        }                                                                                                              \
    }

#define ITSELF(i, unused) i
DEFINE_WEAVE(8, 16)
DEFINE_WEAVE(16, 8)
DEFINE_WEAVE(32, LANES_OF_4)
DEFINE_WEAVE(64, LANES_OF_8)

static void weave(const Move *move, const char *source, char *target) {
#define TRY_WEAVE(bits, rows)                                                                                 \
    if (move->run_bytes * 8 == bits && move->woven_rows == rows && can_weave(rows, bits / 8, VECTOR_BYTES)) { \
        if (move->across.count == rows) weave_##bits(move, source, target, rows, true);                       \
        else weave_##bits(move, source, target, rows, false);                                                 \
    }
#define TRY_FEW(bits) TRY_WEAVE(bits, 2) TRY_WEAVE(bits, 3) TRY_WEAVE(bits, 4)
#define TRY_MORE(bits) TRY_FEW(bits) TRY_WEAVE(bits, 5) TRY_WEAVE(bits, 6) TRY_WEAVE(bits, 7)
    TRY_FEW(8) TRY_FEW(16) TRY_MORE(32) TRY_MORE(64)
}

static void move_box(const Move *move, const char *source, char *target) {
    if (move->woven_rows) {
        weave(move, source, target);
        return;
    }
    const Word bytes = move->run_bytes, side = least(move->along.count, move->across.count);
#define TRY_TILE(bits, lanes)                                                                 \
    if (bytes * 8 == bits && side >= lanes) transpose_##bits##_##lanes(move, source, target); \
    else
#define TRY_CHUNK(chunk)                                                   \
    if (bytes == chunk) move_runs(move, source, target, chunk, true);      \
    else if (bytes > chunk) move_runs(move, source, target, chunk, false); \
    else
    // Runs have one entry across, so no tile fits them.
    EACH_TILE(TRY_TILE)
    TRY_CHUNK(32) TRY_CHUNK(16) TRY_CHUNK(8) TRY_CHUNK(4) TRY_CHUNK(2) move_runs(move, source, target, 1, true);
}
