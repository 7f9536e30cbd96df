// Vectors of VECTOR_BYTES. Only here do the instruction sets differ.

#define PASTED(a, b) a##b
#define JOINED(a, b) PASTED(a, b)
#define VECTOR_OF(type, bytes) type __attribute__((vector_size(bytes)))
typedef VECTOR_OF(uint8_t, VECTOR_BYTES) Bytes;

// Lane i of the result is lane index(i, parameter) of a and b side by side.
#define EACH_2(index, p, i) index((i), p), index((i + 1), p)
#define EACH_4(index, p, i) EACH_2(index, p, i), EACH_2(index, p, i + 2)
#define EACH_8(index, p, i) EACH_4(index, p, i), EACH_4(index, p, i + 4)
#define EACH_16(index, p, i) EACH_8(index, p, i), EACH_8(index, p, i + 8)
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLED(a, b, lanes, index, p) __builtin_shufflevector(a, b, JOINED(EACH_, lanes)(index, p, 0))
#else
#define SHUFFLED(a, b, lanes, index, p) \
    __builtin_shuffle(a, b, (VECTOR_OF(__typeof__(((a) == (a))[0]), sizeof(a))){JOINED(EACH_, lanes)(index, p, 0)})
#endif

// The same with the indices in a vector, which must become constant once loops are unrolled.
#ifdef __clang__
#define PICKED(a, b, indices)                                                                                        \
    ({                                                                                                               \
        __typeof__(a) picked;                                                                                        \
        const unsigned size = sizeof picked / sizeof picked[0];                                                      \
        UNROLLED for (unsigned n = 0; n < size; n++) picked[n] = ((indices)[n] < size ? a : b)[(indices)[n] % size]; \
        picked;                                                                                                      \
    })
#else
#define PICKED __builtin_shuffle
#endif

INLINE Bytes load(const char *source) {
    Bytes value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE void store(char *target, Bytes value) { memcpy(target, &value, sizeof value); }

// A Part names the first bytes of a vector. Memory beyond them is never touched, and loads give zero there.
#if VECTOR_BYTES == 64
#define LANES_OF_4 16
#define LANES_OF_8 8
#define TILE_COLUMNS 8
#define FUSED_4(a, b, c) _mm512_fmadd_ps(a, b, c)
#define FUSED_8(a, b, c) _mm512_fmadd_pd(a, b, c)
typedef __mmask64 Part;
INLINE Part part_of(Word bytes) { return ~(uint64_t)0 >> (64 - bytes); }
INLINE Bytes load_part(const char *source, Part part, int lane_bytes) {
    return (void)lane_bytes, (Bytes)_mm512_maskz_loadu_epi8(part, source);
}
INLINE void store_part(char *target, Bytes value, Part part, int lane_bytes) {
    (void)lane_bytes, _mm512_mask_storeu_epi8(target, part, (__m512i)value);
}
#else
typedef Word Part;
INLINE Part part_of(Word bytes) { return bytes; }

static __attribute__((noinline)) Bytes load_bytes(const char *source, Part part) {
    Bytes value = {0};
    memcpy(&value, source, (size_t)part);
    return value;
}

static __attribute__((noinline)) void store_bytes(char *target, Bytes value, Part part) {
    memcpy(target, &value, (size_t)part);
}

#if VECTOR_BYTES == 32
#define LANES_OF_4 8
#define LANES_OF_8 4
#define TILE_COLUMNS 4
#define FUSED_4(a, b, c) _mm256_fmadd_ps(a, b, c)
#define FUSED_8(a, b, c) _mm256_fmadd_pd(a, b, c)
static const int32_t MASKS[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
INLINE __m256i mask_of(Part part) { return (__m256i)load((const char *)MASKS + 32 - part); }
INLINE Bytes load_words(const char *source, Part part) {
    return (Bytes)_mm256_maskload_ps((const float *)source, mask_of(part));
}
INLINE void store_words(char *target, Bytes value, Part part) {
    _mm256_maskstore_ps((float *)target, mask_of(part), (__m256)value);
}
#else
#define LANES_OF_4 4
#define LANES_OF_8 2
#ifdef __aarch64__
#define TILE_COLUMNS 8
#else
#define TILE_COLUMNS 4
#endif
#define FUSED_4(a, b, c) ((a) * (b) + (c))
#define FUSED_8(a, b, c) ((a) * (b) + (c))
typedef VECTOR_OF(uint32_t, 16) Words;

INLINE Bytes load_words(const char *source, Part part) {
    uint32_t first, second = 0, third = 0;
    memcpy(&first, source, 4);
    if (part > 4) memcpy(&second, source + 4, 4);
    if (part > 8) memcpy(&third, source + 8, 4);
    return (Bytes)(Words){first, second, third, 0};
}

INLINE void store_words(char *target, Bytes value, Part part) { store_bytes(target, value, part); }
#endif

INLINE Bytes load_part(const char *source, Part part, int lane_bytes) {
    return __builtin_expect(part == VECTOR_BYTES, 1) ? load(source)
           : lane_bytes < 4                          ? load_bytes(source, part)
                                                     : load_words(source, part);
}

INLINE void store_part(char *target, Bytes value, Part part, int lane_bytes) {
    if (__builtin_expect(part == VECTOR_BYTES, 1)) store(target, value);
    else if (lane_bytes < 4) store_bytes(target, value, part);
    else store_words(target, value, part);
}
#endif

// Where a lane of `mask` is set, that of a; elsewhere that of b.
#define CHOSEN(mask, a, b) ((__typeof__(a))(((Bytes)(mask) & (Bytes)(a)) | (~(Bytes)(mask) & (Bytes)(b))))
// The same for integers, in a form that compilers turn into one instruction.
#define BLENDED(mask, a, b) (((mask) & (a)) | (~(mask) & (b)))

// Of signed integers with so many bytes. GCC does not find these instructions by itself.
#if VECTOR_BYTES == 64
#define LARGER_4(a, b) _mm512_max_epi32((__m512i)(a), (__m512i)(b))
#define SMALLER_4(a, b) _mm512_min_epi32((__m512i)(a), (__m512i)(b))
#define LARGER_8(a, b) _mm512_max_epi64((__m512i)(a), (__m512i)(b))
#define SMALLER_8(a, b) _mm512_min_epi64((__m512i)(a), (__m512i)(b))
#else
#define LARGER_8(a, b) BLENDED((b) > (a), b, a)
#define SMALLER_8(a, b) BLENDED((b) < (a), b, a)
#if VECTOR_BYTES == 32
#define LARGER_4(a, b) _mm256_max_epi32((__m256i)(a), (__m256i)(b))
#define SMALLER_4(a, b) _mm256_min_epi32((__m256i)(a), (__m256i)(b))
#else
#define LARGER_4 LARGER_8
#define SMALLER_4 SMALLER_8
#endif
#endif

static const uint64_t SET_THEN_CLEAR[16] = {~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull, ~0ull};
INLINE Bytes first_bytes(Word count) { return load((const char *)SET_THEN_CLEAR + 64 - count); }
