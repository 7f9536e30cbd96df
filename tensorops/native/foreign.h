// The few types and functions of DLPack, the CUDA driver, cuBLAS and our own loops that the call path uses, as their stable
// binary interfaces define them. Python supplies the functions' addresses, so nothing here is linked.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { DLPACK_MAJOR = 1, DLPACK_CUDA = 2, DLPACK_COMPLEX = 5 };

typedef struct {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} TensorView;

typedef struct {
    uint32_t major, minor;
    void *previous, *allocate, *take_from_python, *give_to_python;
    int (*view)(void *tensor, TensorView *view);
} ExchangeTable;

enum { OVERLAP_PREDECESSOR = 6 };  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

typedef struct {
    int id;
    union { int flag; uint64_t room[8]; } value;
} LaunchAttribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    LaunchAttribute *attributes;
    unsigned attribute_count;
} LaunchConfiguration;

typedef struct {
    int (*current_context)(void **context);
    int (*is_capturing)(void *stream, int *status);
    int (*launch)(const LaunchConfiguration *, void *function, void **parameters, void **extra);
} Driver;

typedef struct {
    int (*set_stream)(void *handle, void *stream);
    int (*set_workspace)(void *handle, void *workspace, size_t bytes);
    int (*gemm)(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                const void *a, int a_type, int lda, const void *b, int b_type, int ldb,
                const void *beta, void *c, int c_type, int ldc, int compute, int algorithm);
    int (*gemm_strided)(void *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                        const void *a, int a_type, int lda, long long a_stride,
                        const void *b, int b_type, int ldb, long long b_stride,
                        const void *beta, void *c, int c_type, int ldc, long long c_stride,
                        int count, int compute, int algorithm);
} Cublas;

// `run_program` in loops/module.c. False if memory is short.
typedef bool RunLoops(long vector_bytes, const void *program, char *const *addresses, const char *scalars, int threads,
                      const char *core_bits, size_t core_bytes, uintptr_t parallel);
