// The loops of indexed steps, for each type in the order of engines/cpu/indexed.py.
#include "walk.h"

#define TYPE_NAME _float32
#define T float
#define T_BYTES 4
#define TOTAL double
#define CONJUGATED(x) (x)
#include "sums.h"

#define TYPE_NAME _float64
#define T double
#define T_BYTES 8
#define TOTAL double
#define CONJUGATED(x) (x)
#include "sums.h"

#define TYPE_NAME _complex64
#define T float _Complex
#define TOTAL double _Complex
#define CONJUGATED __builtin_conjf
#include "sums.h"

#define TYPE_NAME _complex128
#define T double _Complex
#define TOTAL double _Complex
#define CONJUGATED __builtin_conj
#include "sums.h"

static void run_indexed(const Call *call, Word job, char *scratch) {
    static void (*const by_type[])(const Call *, Word, char *) = {indexed_run_float32, indexed_run_float64,
                                                                  indexed_run_complex64, indexed_run_complex128};
    by_type[((const Indexed *)(call->program + 1))->type](call, job, scratch);
}
