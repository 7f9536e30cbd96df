// Copying a box, as runs or as square tiles that are transposed in registers. Only bits move.
// A last chunk or tile that would overhang is moved back to overlap the one before, so nothing needs a mask.

// How far ahead the lines of runs are asked for. Set on a Zen 3, on the HPTT permutations.
enum { BYTES_AHEAD = 2048, MOST_RUNS_AHEAD = 32 };

INLINE void move_runs(const Move *move, const char *source, char *target, const size_t chunk, const bool is_one_chunk) {
    const Pair *const outer = move->outer.entries, *const runs = move->along.entries;
    const Word last = move->run_bytes - (Word)chunk, count = move->along.count, outer_count = move->outer.count;
    const bool looks_ahead = !is_one_chunk && chunk >= 16 && (move->is_source_far || move->is_target_far);
    // A second walk over the same runs keeps ahead of the one that copies.
    Word later_run = looks_ahead ? least(least(1 + BYTES_AHEAD / move->run_bytes, MOST_RUNS_AHEAD), count - 1) : 0;
    const Pair *later_outer = outer;
    for (Word o = 0; o < outer_count; o++) {
        const char *from = source + outer[o].first;
        char *to = target + outer[o].second;
        _Pragma("GCC unroll 2") for (Word r = 0; r < count; r++) {
            const Pair run = runs[r];
            if (looks_ahead) {
                const char *const later_from = source + later_outer->first + runs[later_run].first;
                const char *const later_to = target + later_outer->second + runs[later_run].second;
                if (++later_run == count) later_run = 0, later_outer = &outer[least(o + 1, outer_count - 1)];
                for (Word i = 0; i < last; i += (Word)chunk) {
                    __builtin_prefetch(later_from + i);
                    __builtin_prefetch(later_to + i, 1);
                    memcpy(to + run.second + i, from + run.first + i, chunk);
                }
                __builtin_prefetch(later_from + last + chunk - 1);
                __builtin_prefetch(later_to + last + chunk - 1, 1);
            } else {
                for (Word i = 0; !is_one_chunk && i < last; i += (Word)chunk)
                    memcpy(to + run.second + i, from + run.first + i, chunk);
            }
            memcpy(to + run.second + (is_one_chunk ? 0 : last), from + run.first + (is_one_chunk ? 0 : last), chunk);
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

// One square tile. Its rows begin at from + along[n], and go to to + across[n]. The lines that continue them are asked
// for, in a tensor that is not in the cache.
#define DEFINE_TILE_TRANSPOSE(bits, lanes)                                                                          \
    INLINE void transpose_tile_##bits##_##lanes(const Move *move, const char *from, char *to, const Pair *along,    \
                                                const Pair *across) {                                               \
        typedef VECTOR_OF(uint##bits##_t, bits / 8 * lanes) Row;                                                    \
        enum { ROW_LANES = lanes, GROUP_LANES = lanes < 128 / bits ? lanes : 128 / bits };                          \
        const int groups = lanes / GROUP_LANES;                                                                     \
        Row rows[lanes];                                                                                            \
        UNROLLED for (int n = 0; n < lanes; n++) memcpy(&rows[n], from + along[n].first, sizeof(Row));              \
        if (sizeof(Row) >= 32 && move->is_source_far)                                                               \
            UNROLLED for (int n = 0; n < lanes; n++) __builtin_prefetch(from + along[n].first + 2 * LINE_BYTES);    \
        UNROLLED for (int g = 0; g < groups; g++)                                                                   \
            TRANSPOSE_ROWS(lanes, g * GROUP_LANES, 1, GROUP_LANES, ZIP_WITHIN_GROUPS)                               \
        UNROLLED for (int g = 0; g < GROUP_LANES; g++) TRANSPOSE_ROWS(lanes, g, GROUP_LANES, groups, ZIP_GROUPS)    \
        UNROLLED for (int n = 0; n < lanes; n++) memcpy(to + across[n].second, &rows[n], sizeof(Row));              \
        if (sizeof(Row) >= 32 && move->is_target_far)                                                               \
            UNROLLED for (int n = 0; n < lanes; n++) __builtin_prefetch(to + across[n].second + 2 * LINE_BYTES, 1); \
    }

// The tiles of a box, in the order of whichever side lies in memory.
#define DEFINE_TRANSPOSE(bits, lanes)                                                                     \
    DEFINE_TILE_TRANSPOSE(bits, lanes)                                                                    \
    static void transpose_##bits##_##lanes(const Move *given, const char *source, char *target) {         \
        const Move move = *given;                                                                         \
        const Pair *outer = move.outer.entries, *const along = move.along.entries;                        \
        const Pair *const across = move.across.entries;                                                   \
        const Word last_slow = (move.follows_source ? move.along : move.across).count - lanes;            \
        const Word last_fast = (move.follows_source ? move.across : move.along).count - lanes;            \
        for (const Pair *const end = outer + move.outer.count; outer < end; outer++)                      \
            for (Word slow = 0; slow < last_slow + lanes; slow += lanes)                                  \
                for (Word fast = 0; fast < last_fast + lanes; fast += lanes) {                            \
                    const Word i = least(slow, last_slow), j = least(fast, last_fast);                    \
                    const Word p = move.follows_source ? i : j, q = move.follows_source ? j : i;          \
                    transpose_tile_##bits##_##lanes(&move, source + outer->first + q * (bits / 8),        \
                                                    target + outer->second + p * (bits / 8), along + p,   \
                                                    across + q);                                          \
                }                                                                                         \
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
        const Pair *const starts = (splits ? move->across : move->along).entries, *outer = move->outer.entries;        \
        for (const Pair *const end = outer + move->outer.count; outer < end; outer++) {                                \
            const char *from[MOST_WOVEN_ROWS];                                                                         \
            char *to[MOST_WOVEN_ROWS];                                                                                 \
            UNROLLED for (int j = 0; j < rows; j++) {                                                                  \
                from[j] = source + outer->first + (splits ? j * step : starts[j].first);                               \
                to[j] = target + outer->second + (splits ? starts[j].second : j * step);                               \
            }                                                                                                          \
            for (Word next = 0; next < last + step; next += step) {                                                    \
                const Word read = least(next, last) * (splits ? rows : 1),                                             \
                           written = least(next, last) * (splits ? 1 : rows);                                          \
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
#if VECTOR_BYTES >= 64
    TRY_CHUNK(64)
#endif
#if VECTOR_BYTES >= 32
    TRY_CHUNK(32)
#endif
    TRY_CHUNK(16) TRY_CHUNK(8) TRY_CHUNK(4) TRY_CHUNK(2) move_runs(move, source, target, 1, true);
}
