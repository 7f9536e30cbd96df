// Conversions between a tensor's type and the arithmetic's, on buffers whose length is a multiple of 16 elements.

INLINE float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

// Unlike a conditional expression, this stays a vector operation around arithmetic on floats.
INLINE uint32_t either(bool condition, uint32_t a, uint32_t b) {
    return (-(uint32_t)condition & a) | (((uint32_t)condition - 1) & b);
}

// Rounds to the nearest, and ties to even.
INLINE uint32_t to_bfloat16(float value) {
    const uint32_t bits = as_bits(value);
    return either((bits & 0x7fffffff) > 0x7f800000, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The two names, the types of their parts, how many parts an element has in each, and a part of the result from x.
#define EACH_CONVERSION(X)                                                   \
    X(bfloat16, float32, uint16_t, float, 1, 1, as_float((uint32_t)x << 16)) \
    X(float32, bfloat16, float, uint16_t, 1, 1, to_bfloat16(x))              \
    X(float32, float64, float, double, 1, 1, x)                              \
    X(float64, float32, double, float, 1, 1, x)                              \
    X(complex64, complex128, float, double, 2, 2, x)                         \
    X(complex128, complex64, double, float, 2, 2, x)                         \
    X(float32, complex64, float, float, 1, 2, x)                             \
    X(float64, complex128, double, double, 1, 2, x)                          \
    X(bool, bool, uint8_t, uint8_t, 1, 1, x != 0)                            \
    X(bool, int32, uint8_t, int32_t, 1, 1, x != 0)                           \
    X(bool, int64, uint8_t, int64_t, 1, 1, x != 0)                           \
    X(bool, float32, uint8_t, float, 1, 1, x != 0)                           \
    X(bool, float64, uint8_t, double, 1, 1, x != 0)                          \
    X(int8, int32, int8_t, int32_t, 1, 1, x)                                 \
    X(uint8, int32, uint8_t, int32_t, 1, 1, x)                               \
    X(int16, int32, int16_t, int32_t, 1, 1, x)                               \
    X(uint16, int32, uint16_t, int32_t, 1, 1, x)                             \
    X(int32, int8, uint32_t, uint8_t, 1, 1, x)                               \
    X(int32, int16, uint32_t, uint16_t, 1, 1, x)                             \
    X(int32, int64, int32_t, int64_t, 1, 1, x)                               \
    X(int8, float32, int8_t, float, 1, 1, x)                                 \
    X(uint8, float32, uint8_t, float, 1, 1, x)                               \
    X(int32, float64, int32_t, double, 1, 1, x)                              \
    X(int64, float64, int64_t, double, 1, 1, x)

// The inner loop has a fixed length, so compilers turn it into vector code at any usual level of optimisation.
#define DEFINE_CONVERSION(from, to, From, To, read, written, value)                                     \
    static void from##_to_##to(const void *restrict source, void *restrict target, Word count) {        \
        const From *parts = source;                                                                     \
        for (To *results = target; count > 0; count -= 16, parts += 16 * read, results += 16 * written) \
            _Pragma("GCC unroll 1") for (int n = 0; n < 16 * read; n++) {                               \
                const From x = parts[n];                                                                \
                results[n * (written / read)] = (To)(value);                                            \
                if (written > read) results[2 * n + 1] = 0;                                             \
            }                                                                                           \
    }
EACH_CONVERSION(DEFINE_CONVERSION)

// The wider instruction sets convert float16 themselves.
#if VECTOR_BYTES >= 32
static void float16_to_float32(const void *source, void *target, Word count) {
    for (Word n = 0; n < count; n += 8)
        _mm256_storeu_ps((float *)target + n, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source + n / 8)));
}

static void float32_to_float16(const void *source, void *target, Word count) {
    for (Word n = 0; n < count; n += 8)
        _mm_storeu_si128((__m128i *)target + n / 8,
                         _mm256_cvtps_ph(_mm256_loadu_ps((const float *)source + n), _MM_FROUND_TO_NEAREST_INT));
}
#else
INLINE float from_float16(uint32_t half) {
    const uint32_t size = half & 0x7fff, normal = (size << 13) + either(size >= 0x7c00, 224u << 23, 112u << 23);
    return as_float((half & 0x8000) << 16 | either(size < 0x400, as_bits((float)(int32_t)size * 0x1p-24f), normal));
}

// Rounds to the nearest, and ties to even. Adding 0.5 leaves a subnormal's digits at the end of the sum.
INLINE uint32_t to_float16(float value) {
    const uint32_t bits = as_bits(value), size = bits & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13,
                   subnormal = as_bits(as_float(size) + 0.5f) - as_bits(0.5f);
    const uint32_t finite = either(size < 113u << 23, subnormal, normal),
                   beyond = either(size > 0x7f800000, 0x7e00, 0x7c00);
    return (bits >> 16 & 0x8000) | either(size < 143u << 23, finite, beyond);
}

DEFINE_CONVERSION(float16, float32, uint16_t, float, 1, 1, from_float16(x))
DEFINE_CONVERSION(float32, float16, float, uint16_t, 1, 1, to_float16(x))
#endif

#define LIST_CONVERSION(from, to, ...) {#from " " #to, from##_to_##to},
static const Conversion conversions[] = {
    {"float16 float32", float16_to_float32},
    {"float32 float16", float32_to_float16},
    EACH_CONVERSION(LIST_CONVERSION){NULL, NULL},
};
