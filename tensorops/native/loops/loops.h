// What the parts of the loops share. engines/cpu/compiled/records.py writes Program, Step, Tensor and Mode as words.
// docs/cpu.md explains boxes, buffers, tables and the loops.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// Raise this with records.py's, so that a stale build is refused.
enum { RECORD_VERSION = 9 };

typedef int64_t Word;
enum { A, B, OUT, TENSORS };
enum { MOST_MODES = 64, MOST_STEPS = 8, KEPT_SHAPES = 4, MOST_WOVEN_ROWS = 7, LINE_BYTES = 64 };
enum { TILE_HEIGHT = 3, TALL_HEIGHT = 8, MOST_SLAB_VECTORS = 96 };
enum { MOST_SHALLOW_TERMS = 8, MOST_SHALLOW_COLUMNS = 4 };
enum { BYTES_AHEAD = 6144 };  // how far ahead a copy asks for lines; set on a Zen 4, on tensors of 16 and 160 MB
enum { COPY, TILES, LANES, DOTS };               // Step.loop
enum { VECTORS, COLUMNS, OUTER, TERMS, ROLES };  // Mode.role: the table that lists a box's indices of the mode
enum { UNSCALED, ALPHA, ALPHA_AND_BETA };        // Step.scaling
enum { NONE = -1 };
enum { HUGE_PAGE_BYTES = 1 << 21 };

typedef struct {
    Word extent, box, role;
    Word walked;            // entry n names the mode whose boxes change n-th fastest
    Word strides[TENSORS];  // in bytes
    Word staged[TENSORS];   // in elements of a tensor's buffer
} Mode;

typedef struct {
    Word base;  // one of the call's addresses, or NONE for the thread's scratch
    Word offset, block_stride, itemsize;
    Word is_far;         // it is in no near cache, so its lines are asked for ahead
    Word modes;          // a bit for each that it has
    Word elements;       // of its buffer; 0 if the loop works on the tensor where it lies
    Word widen, narrow;  // conversions to and from the arithmetic's type, or NONE
    Word raw, ready;     // its buffers in the scratch, in its own type and in the arithmetic's
} Tensor;

typedef struct {
    Word loop, vector_bytes, arithmetic, itemsize, scaling, is_conjugated[2];
    Word has_b;                 // otherwise b is a constant that changes nothing
    Word vector_tensors;        // a bit for each tensor that is read or written in vectors
    Word columns_are_inner;     // tiles pass over all of b's columns before they take the next vectors of a
    Word streams_a;             // tiles read a straight from memory
    Word panels, slab_vectors;  // the buffer for a's panels, and how many vectors it holds for each term; or 0
    Word parts, part_stride;    // a long sum is cut into parts, each with a result of its own
    Word sums_blocks;           // out's block stride leads from one job's part to the next
    Word former;                // the buffer for what out held before
    Word mode_count;
    Tensor tensors[TENSORS];
    Mode modes[];
} Step;

// With no blocks, threads share the boxes of one step. Otherwise they share the blocks, and run every step on each.
// The steps follow, and then as many again for the last block.
// A job is one block. If the last step sums over the blocks, a job is several, which add up to one part of that sum.
typedef struct {
    Word blocks, blocks_per_job, step_count, scratch_bytes;
    Word result, mapped_bytes;  // one of the call's addresses, and how many bytes from there pages.c maps; or 0
} Program;

// A grouped problem's program has GROUPED in place of `blocks`, and then its count of jobs. grouped/table.h has the rest.
enum { GROUPED = -1 };
typedef struct {
    Program program;
    Word arithmetic, method, is_in_order;  // otherwise the longest jobs come first, and threads take them singly
} GroupedHead;
// In place of `blocks`, for a step with indexed axes. Its count of jobs follows, and indexed/walk.h has the rest.
enum { INDEXED = -3 };
// In place of `blocks`, for a pointwise step. Its count of jobs follows, and pointwise/jobs.h has the rest.
enum { POINTWISE = -4 };

typedef struct {
    Word first, second;
} Pair;

typedef struct {
    Word at[TENSORS], bytes;
} Place;

typedef struct {
    void *entries;
    Word count, room_bytes;
} Table;

// How one box is copied. Pairs hold offsets in the source and in the target.
typedef struct {
    Word run_bytes;              // contiguous in both
    Word woven_rows;             // the count of `along` or `across`, if that is small and the other continues it
    bool follows_source;         // the source is in memory and the target in cache
    bool is_source_far, is_target_far;
    Pair lead;                   // to the next box
    Table along, across, outer;  // in a transpose, `along` is contiguous in the target and `across` in the source
} Move;

// Where a box lies in a tensor: the offsets of runs without gaps.
typedef struct {
    Table runs;
    Word run_bytes;
} Footprint;

// How one box is multiplied. Terms are Pairs, and the other tables hold Places.
typedef struct {
    const Step *step;
    Table tables[ROLES];
    Table panel_terms;  // the terms again, with a's offsets those in a panel
    char *panels;
    Word run_vectors;  // so many entries of the vectors' table lie side by side, and only the last may be short
    // From an element to its place in the next box, which is asked for while this one is used. 0 within a near cache.
    Word leads[TENSORS];
    Footprint footprints[TENSORS];  // for tiles, of b and out if they are read from afar
    bool accumulates;
} Product;

typedef void Multiply(const Product *product, const char *a, const char *b, char *out);
typedef struct Call Call;
typedef void Convert(const void *source, void *target, Word count);

typedef struct {
    const char *name;
    Multiply *tiles, *tiles_on_panels, *lanes, *dots;
    // Takes alpha and then beta. `former` may be NULL.
    void (*scale)(char *values, const char *former, Word bytes, const char *scalars);
    void (*run_grouped)(const Call *call, Word job, char *scratch);  // only for the four types of BLAS
} Arithmetic;

typedef struct {
    const char *name;
    Convert *convert;
} Conversion;

// The loops for one instruction set. Both lists end with NULL.
typedef struct {
    Word vector_bytes;
    void (*move)(const Move *move, const char *source, char *target);
    const Arithmetic *const *arithmetics;
    const Conversion *conversions;
    void (*run_indexed)(const Call *call, Word job, char *scratch);
    void (*run_pointwise)(const Word *words, char *const *addresses, char *scratch, Word first, Word end);
} Loops;

extern const Loops portable_loops, avx2_loops, avx512_loops;

// All the tables for one shape of box.
typedef struct {
    uint64_t short_modes;  // a bit for each mode whose last box this is, if that is shorter than the others
    Word used_at;          // by the cursor's clock; 0 if the tables are not filled
    Product product;
    Move moves[TENSORS], fetch_out;
} Shape;

typedef struct {
    const char *source;
    uint64_t short_modes;
} Staged;

// What a thread knows of a step: the shapes of its latest boxes, and where its buffers were filled from.
typedef struct {
    const Step *step;
    Word clock;
    Shape shapes[KEPT_SHAPES];
    Staged staged[TENSORS];
} Cursor;

typedef struct {
    Cursor cursors[MOST_STEPS];
    char *scratch;
    Word scratch_bytes;
} Worker;

struct Call {
    const Loops *loops;
    const Program *program;
    char *const *addresses;
    const char *scalars;
};

// Whatever returns a bool returns false when memory is short.
// tables.c
bool lay_out_box(Shape *shape, const Step *step);
void free_tables(Shape *shape);
// steps.c
Word job_count(const Program *program);
bool begin_call(Worker *worker, const Call *call);
bool run_jobs(Worker *worker, const Call *call, Word first, Word end);
// pages.c. It tells whether more parts follow.
bool map_pages(const Call *call, Word part);
// team.c
enum { MOST_CORES = 1024 };
typedef struct { unsigned char bits[MOST_CORES / 8]; } Cores;
bool set_up_team(void);
// OpenMP's GOMP_parallel, which calls a function on each of its threads.
typedef void Parallel(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
// With `parallel`, the helpers are OpenMP's threads and not ours.
bool run_on_team(const Call *call, int threads, const Cores *cores, Parallel *parallel);

// Into the second-level cache, which can wait for several times as many lines at once as the first.
INLINE void ask_for(const char *address) { __builtin_prefetch(address, 0, 2); }

INLINE Word least(Word a, Word b) { return a < b ? a : b; }

// Whether so many alternating rows have a loop of their own. With as many rows as lanes, a square tile is better.
INLINE bool can_weave(Word rows, Word itemsize, Word vector_bytes) {
    return rows > 1 && rows <= (itemsize < 4 ? 4 : MOST_WOVEN_ROWS) && rows * itemsize < vector_bytes;
}
