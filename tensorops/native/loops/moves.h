// Copying a box, as runs or as square tiles that are transposed in registers. Only bits move.
// A last chunk or tile that would overhang is moved back to overlap the one before, so nothing needs a mask.

// How far ahead lines are asked for. Set on a Zen 4, on the HPTT permutations.
enum { RUNS_AHEAD = 8, ROWS_AHEAD = 64 };

INLINE void move_runs(const Move *move, const char *source, char *target, const size_t chunk, const bool is_one_chunk) {
    const Pair *const outer = move->outer.entries, *const runs = move->along.entries;
    const Word last = move->run_bytes - (Word)chunk, count = move->along.count;
    for (Word o = 0; o < move->outer.count; o++) {
        const char *from = source + outer[o].first;
        char *to = target + outer[o].second;
        _Pragma("GCC unroll 2") for (Word r = 0; r < count; r++) {
            const Pair run = runs[r];
            if (!is_one_chunk && chunk >= 16) {
                const Pair later = runs[least(r + RUNS_AHEAD, count - 1)];
                for (Word i = 0; i < last; i += (Word)chunk) {
                    __builtin_prefetch(from + later.first + i);
                    __builtin_prefetch(to + later.second + i, 1);
                    memcpy(to + run.second + i, from + run.first + i, chunk);
                }
                __builtin_prefetch(from + later.first + last + chunk - 1);
                __builtin_prefetch(to + later.second + last + chunk - 1, 1);
            } else {
                memcpy(to + run.second, from + run.first, chunk);
            }
            if (!is_one_chunk) memcpy(to + run.second + last, from + run.first + last, chunk);
        }
    }
}

#define ZIPPED_LOW(i, lanes) (i / 2 + i % 2 * lanes)
#define ZIPPED_HIGH(i, lanes) (lanes / 2 + i / 2 + i % 2 * lanes)

// The tiles of a transpose, in the order of whichever side lies in memory.
typedef struct {
    Word outer, slow, fast;
} TileWalk;

typedef struct {
    const char *from;
    char *to;
    const Pair *along, *across;
} TilePlace;

// Gives the walk's tile, and moves on.
INLINE TilePlace next_tile(TileWalk *walk, const Move *move, const char *source, char *target, const int lanes,
                           const int bytes) {
    const bool reads_on = move->follows_source;
    const Word slow_count = (reads_on ? move->along : move->across).count,
               fast_count = (reads_on ? move->across : move->along).count;
    const Word slow = least(walk->slow, slow_count - lanes), fast = least(walk->fast, fast_count - lanes);
    const Word p = reads_on ? slow : fast, q = reads_on ? fast : slow;
    const Pair outer = ((const Pair *)move->outer.entries)[walk->outer];
    if ((walk->fast += lanes) >= fast_count) {
        walk->fast = 0;
        if ((walk->slow += lanes) >= slow_count) walk->slow = 0, walk->outer++;
    }
    return (TilePlace){source + outer.first + q * bytes, target + outer.second + p * bytes,
                       (const Pair *)move->along.entries + p, (const Pair *)move->across.entries + q};
}

// Asks for the lines of a later tile, and for those that continue this one's rows.
INLINE void prefetch_tiles(const Move *move, TilePlace tile, TilePlace later, const int lanes, const int row_bytes) {
    if (move->is_source_far)
        UNROLLED for (int n = 0; n < lanes; n++) {
            __builtin_prefetch(later.from + later.along[n].first + row_bytes - 1, 0, 2);
            __builtin_prefetch(tile.from + tile.along[n].first + 2 * LINE_BYTES, 0, 2);
        }
    if (move->is_target_far)
        UNROLLED for (int n = 0; n < lanes; n++) {
            __builtin_prefetch(later.to + later.across[n].second + row_bytes - 1, 1);
            __builtin_prefetch(tile.to + tile.across[n].second + 2 * LINE_BYTES, 1);
        }
}

// Zipping the upper half of the rows with the lower half, log2(lanes) times, transposes them.
#define DEFINE_TRANSPOSE(bits, lanes)                                                                                 \
    static void transpose_##bits##_##lanes(const Move *given, const char *source, char *target) {                     \
        typedef VECTOR_OF(uint##bits##_t, bits / 8 * lanes) Row;                                                      \
        const Move move = *given;                                                                                     \
        const bool looks_ahead = sizeof(Row) >= 32 && (move.is_source_far || move.is_target_far);                     \
        TileWalk walk = {0, 0, 0}, ahead = walk;                                                                      \
        for (int n = 0; looks_ahead && n < ROWS_AHEAD / lanes && ahead.outer < move.outer.count; n++)                 \
            next_tile(&ahead, &move, source, target, lanes, bits / 8);                                                \
        while (walk.outer < move.outer.count) {                                                                       \
            const TilePlace tile = next_tile(&walk, &move, source, target, lanes, bits / 8);                          \
            if (looks_ahead && ahead.outer < move.outer.count)                                                        \
                prefetch_tiles(&move, tile, next_tile(&ahead, &move, source, target, lanes, bits / 8), lanes,         \
                               sizeof(Row));                                                                          \
            Row rows[lanes], zipped[lanes];                                                                           \
            UNROLLED for (int n = 0; n < lanes; n++) memcpy(&rows[n], tile.from + tile.along[n].first, sizeof(Row));  \
            UNROLLED for (int round = 0; round < __builtin_ctz(lanes); round++) {                                     \
                UNROLLED for (int n = 0; n < lanes / 2; n++) {                                                        \
                    zipped[2 * n] = SHUFFLED(rows[n], rows[n + lanes / 2], lanes, ZIPPED_LOW, lanes);                 \
                    zipped[2 * n + 1] = SHUFFLED(rows[n], rows[n + lanes / 2], lanes, ZIPPED_HIGH, lanes);            \
                }                                                                                                     \
                UNROLLED for (int n = 0; n < lanes; n++) rows[n] = zipped[n];                                         \
            }                                                                                                         \
            UNROLLED for (int n = 0; n < lanes; n++) memcpy(tile.to + tile.across[n].second, &rows[n], sizeof(Row));  \
        }                                                                                                             \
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
