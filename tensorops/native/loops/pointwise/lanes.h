// The instructions of a pointwise step, for real or complex numbers of one width.
// Needs: T, T_BYTES, WHOLE (an integer as wide as T), MATH(name), PARTS.
#define OWN(name) JOINED(JOINED(name##_, T_BYTES), JOINED(_, PARTS))
#define Lanes OWN(Lanes)
#define Element OWN(Element)
#define LANE_COUNT JOINED(LANES_OF_, T_BYTES)
typedef VECTOR_OF(T, VECTOR_BYTES) Lanes;
typedef struct { T parts[PARTS]; } Element;

// Sums are kept in double precision, whatever the lanes have.
static void OWN(add_up)(const Box *box, const Runs *runs, char *tensor, const T *lanes) {
    const Word *table = box->words + runs->table;
    for (Word r = 0; box->is_first && r < runs->count; r++)
        for (Word n = 0; n < (runs->stride ? runs->length : 1); n++)
            memset((double *)(tensor + table[r]) + n * runs->stride * PARTS, 0, PARTS * sizeof(double));
    for (Word r = 0; r < runs->count; r++, lanes += runs->length * PARTS) {
        double *totals = (double *)(tensor + table[r]), sums[8] = {0};
        const Word reals = runs->length * PARTS;
        if (runs->stride) {
            for (Word n = 0; n < runs->length; n++)
                for (int part = 0; part < PARTS; part++) totals[n * runs->stride * PARTS + part] += lanes[n * PARTS + part];
            continue;
        }
        for (Word n = 0; n + 8 <= reals; n += 8)
            for (int own = 0; own < 8; own++) sums[own] += lanes[n + own];
        for (Word n = reals & ~7; n < reals; n++) sums[n % 8] += lanes[n];
        for (int own = 0; own < 8; own++) totals[own % PARTS] += sums[own];
    }
}

#if PARTS == 1
// exp(x) is 2^k exp(r), with r at most half of log 2. The power is applied in two halves, so that it can be subnormal.
INLINE Lanes OWN(exponential)(Lanes x) {
    typedef VECTOR_OF(WHOLE, VECTOR_BYTES) Wholes;
    enum { DIGITS = T_BYTES == 4 ? 23 : 52, BIAS = T_BYTES == 4 ? 127 : 1023, DEGREE = T_BYTES == 4 ? 7 : 13 };
    const Lanes zero = {0}, limit = zero + (T)(T_BYTES == 4 ? 110 : 760), rounder = zero + (T)((WHOLE)3 << (DIGITS - 1));
    x = CHOSEN(x > limit, limit, CHOSEN(x < -limit, -limit, x));
    const Lanes shifted = x * (T)1.4426950408889634 + rounder, k = shifted - rounder;
    const Lanes r = x - k * (T)0.693145751953125 - k * (T)1.42860682030941723212e-6;
    Lanes sum = zero + 1;
    UNROLLED for (int n = DEGREE; n > 0; n--) sum = sum * (r * (T)(1.0 / n)) + 1;
    const Wholes whole = (Wholes)shifted - (Wholes)rounder, half = (Wholes)(k * (T)0.5 + rounder) - (Wholes)rounder;
    return sum * (Lanes)(((half + BIAS) & (2 * BIAS + 1)) << DIGITS) * (Lanes)(((whole - half + BIAS) & (2 * BIAS + 1)) << DIGITS);
}
#else
#define REAL_OF(i, unused) ((i) & ~1)
#define IMAGINARY_OF(i, unused) ((i) | 1)
#define PARTNER_OF(i, unused) ((i) ^ 1)
#define DIFFERENCE_OR_SUM(i, lanes) ((i) + (i) % 2 * (lanes))
// From the products with a factor's real part and those with its imaginary part, to the complex product.
INLINE Lanes OWN(combined)(Lanes with_real, Lanes with_imaginary) {
    const Lanes swapped = SHUFFLED(with_imaginary, with_imaginary, LANE_COUNT, PARTNER_OF, 0);
    return SHUFFLED(with_real - swapped, with_real + swapped, LANE_COUNT, DIFFERENCE_OR_SUM, LANE_COUNT);
}

// Smith's method, as in NumPy.
INLINE Element OWN(quotient)(Element a, Element b) {
    const bool is_real_larger = MATH(fabs)(b.parts[0]) >= MATH(fabs)(b.parts[1]);
    const T large = b.parts[!is_real_larger], small = b.parts[is_real_larger];
    if (large == 0 && small == 0) return (Element){{a.parts[0] / MATH(fabs)(large), a.parts[1] / MATH(fabs)(large)}};
    const T ratio = small / large, scale = 1 / (large + small * ratio);
    if (is_real_larger) return (Element){{(a.parts[0] + a.parts[1] * ratio) * scale, (a.parts[1] - a.parts[0] * ratio) * scale}};
    return (Element){{(a.parts[0] * ratio + a.parts[1]) * scale, (a.parts[1] * ratio - a.parts[0]) * scale}};
}

static T complex OWN(power)(T complex a, T complex b) {
    if (b == 0) return 1;
    return a != 0 ? MATH(cpow)(a, b) : MATH(creal)(b) > 0 ? 0 : __builtin_complex((T)NAN, (T)NAN);
}
#endif

// Adds up the products of each two operands after the first. The second of the two may be uniform.
static void OWN(dot)(const Box *box, const Operation *operation, char *target, Word bytes) {
    for (Word at = 0; at < bytes; at += CHUNK_BYTES) {
        Lanes sums[PARTS][CHUNK_VECTORS];
        UNROLLED for (int n = 0; n < PARTS * CHUNK_VECTORS; n++) sums[n / CHUNK_VECTORS][n % CHUNK_VECTORS] = -(Lanes){0};
        for (const Word *pair = operation->operands + 1; pair < operation->operands + operation->count; pair += 2) {
            const char *a = box->registers[pair[0] >> 1] + (pair[0] & 1 ? 0 : at), *b = box->registers[pair[1] >> 1];
#if PARTS == 1
#define ADD_TERMS(factor) \
    UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++) sums[0][v] += (Lanes)load(a + v * VECTOR_BYTES) * (Lanes)load(factor)
#else
#define ADD_TERMS(factor)                                                        \
    UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++) {                           \
        const Lanes x = (Lanes)load(a + v * VECTOR_BYTES), y = (Lanes)load(factor); \
        sums[0][v] += x * SHUFFLED(y, y, LANE_COUNT, REAL_OF, 0);                \
        sums[1][v] += x * SHUFFLED(y, y, LANE_COUNT, IMAGINARY_OF, 0);           \
    }
#endif
            if (pair[1] & 1) { ADD_TERMS(b); }
            else { ADD_TERMS(b + at + v * VECTOR_BYTES); }
#undef ADD_TERMS
        }
        UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++) {
#if PARTS == 2
            sums[0][v] = OWN(combined)(sums[0][v], sums[1][v]);
#endif
            store(target + at + v * VECTOR_BYTES, (Bytes)sums[0][v]);
        }
    }
}

static void OWN(operate)(const Box *box, const Operation *operation) {
    const Word *operands = operation->operands, is_uniform = operands[0] & 1;
    char *target = lanes_of(box, operands[0]);
    if (operation->operation == ADD_UP) {
        const char *lanes = every_lane(box, operands[0], sizeof(Element));
        return OWN(add_up)(box, &box->runs[operands[1]], box->tensors[operands[1]], (const T *)lanes);
    }
    const Word points = is_uniform ? CHUNK_BYTES / (Word)sizeof(Element) : box->points, bytes = points * (Word)sizeof(Element);
    const Word first = operands[1], second = operands[operation->count > 2 ? 2 : 1];
    const char *a = box->registers[first >> 1], *b = box->registers[second >> 1];
    box->registers[operands[0] >> 1] = target;
    // These go through the operands by vectors, or by elements of any types.
#define BY_VECTORS(value)                                                                         \
    for (Word at = 0; at < bytes; at += CHUNK_BYTES, a += first & 1 ? 0 : CHUNK_BYTES, b += second & 1 ? 0 : CHUNK_BYTES) \
        UNROLLED for (int v = 0; v < CHUNK_BYTES; v += VECTOR_BYTES) {                            \
            const Lanes x = (Lanes)load(a + v), y = (Lanes)load(b + v);                           \
            (void)y, store(target + at + v, (Bytes)(value));                                      \
        }                                                                                         \
    return
#define BY_ELEMENTS(From, To, ...)                                                              \
    if (!((first | second) & 1))                                                                \
        _Pragma("GCC ivdep") for (Word n = 0; n < points; n++) {                                \
            const From x = ((const From *)a)[n], y = ((const From *)b)[n];                      \
            (void)y, ((To *)target)[n] = __VA_ARGS__;                                           \
        }                                                                                       \
    else                                                                                        \
        for (Word n = 0; n < points; n++) {                                                     \
            const From x = ((const From *)a)[first & 1 ? 0 : n], y = ((const From *)b)[second & 1 ? 0 : n]; \
            (void)y, ((To *)target)[n] = is_uniform && n ? *(To *)target : __VA_ARGS__;         \
        }                                                                                       \
    return
    switch (operation->operation) {
    case ADD: BY_VECTORS(x + y);
    case SUBTRACT: BY_VECTORS(x - y);
    case NEGATIVE: BY_VECTORS(-x);
    case DOT: return OWN(dot)(box, operation, target, bytes);
#if PARTS == 1
    case MULTIPLY: BY_VECTORS(x * y);
    case DIVIDE: BY_VECTORS(x / y);
    case EXP: BY_VECTORS(OWN(exponential)(x));
#ifdef SQRT_4
    case SQRT: BY_VECTORS(JOINED(SQRT_, T_BYTES)(x));
#else
    case SQRT: BY_ELEMENTS(T, T, MATH(sqrt)(x));
#endif
    case POWER: BY_ELEMENTS(T, T, MATH(pow)(x, y));
    case ABS: BY_ELEMENTS(T, T, MATH(fabs)(x));
    case REAL_PART: BY_ELEMENTS(T complex, T, MATH(creal)(x));
    case IMAGINARY_PART: BY_ELEMENTS(T complex, T, MATH(cimag)(x));
    case MODULUS: BY_ELEMENTS(T complex, T, MATH(cabs)(x));
#else
    case MULTIPLY: return OWN(dot)(box, operation, target, bytes);
    case DIVIDE: BY_ELEMENTS(Element, Element, OWN(quotient)(x, y));
    case EXP: BY_ELEMENTS(T complex, T complex, MATH(cexp)(x));
    case SQRT: BY_ELEMENTS(T complex, T complex, MATH(csqrt)(x));
    case POWER: BY_ELEMENTS(T complex, T complex, OWN(power)(x, y));
    case CONJ: BY_ELEMENTS(Element, Element, (Element){{x.parts[0], -x.parts[1]}});
    case FROM_PARTS: BY_ELEMENTS(T, Element, (Element){{x, y}});
#endif
    }
#undef BY_VECTORS
#undef BY_ELEMENTS
}

#undef OWN
#undef Lanes
#undef Element
#undef LANE_COUNT
#undef PARTS
