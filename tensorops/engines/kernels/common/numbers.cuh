// Element types, conversions and operators, as NumPy defines them.
// Needs: ALL_TYPES, INDIRECT, HAS_DEVICE_SCALARS, KEPT_INFINITY.
struct Bool { unsigned char byte; };
template <class R> struct alignas(2 * sizeof(R)) Complex { R re, im; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_complex = same<T, Complex<float>> || same<T, Complex<double>>;
template <class T> constexpr bool is_float = same<T, float> || same<T, double>;

template <class T> INLINE T highest() {
    if constexpr (is_float<T>) return __uint_as_float(0x7f800000u);
    else return ~0ull >> (64 - 8 * sizeof(T) + ((T)-1 < 0));
}

template <class T> INLINE T lowest() {
    if constexpr (is_float<T>) return -highest<T>();
    else return ~highest<T>();
}

template <class To, class From> INLINE To plainly_converted(From x);

// In max-plus and min-plus, a copy turns one type's zero into the other's. KEPT_INFINITY is that zero's sign, or 0.
template <class To, class From> INLINE To convert(From x) {
    if constexpr (KEPT_INFINITY == 0 || same<To, From>) return plainly_converted<To>(x);
    else if constexpr (same<From, Half> || same<From, BFloat>) return convert<To>(widen(x));
    else if constexpr (!is_float<From> && (same<To, Half> || same<To, BFloat>)) return convert<To>(convert<double>(x));
    else if constexpr (same<To, Half> || same<To, BFloat>) return plainly_converted<To>(x);
    else if constexpr (KEPT_INFINITY > 0) return x == highest<From>() ? highest<To>() : plainly_converted<To>(x);
    else return x == lowest<From>() && x < 0 ? lowest<To>() : plainly_converted<To>(x);
}

template <class To, class From> INLINE To plainly_converted(From x) {
    if constexpr (same<To, From>) return x;
    else if constexpr (same<From, Half> || same<From, BFloat>) return convert<To>(widen(x));
    else if constexpr (same<From, Bool>) return convert<To>((int)(x.byte != 0));
    else if constexpr (is_complex<From> && is_complex<To>) return {(decltype(To::re))x.re, (decltype(To::re))x.im};
    else if constexpr (is_complex<From> && same<To, Bool>) return {x.re != 0 || x.im != 0};
    else if constexpr (is_complex<From>) return convert<To>(x.re);
    else if constexpr (is_complex<To>) return {(decltype(To::re))x, 0};
    else if constexpr (same<To, Bool>) return {x != 0};
    else if constexpr (same<To, Half> && same<From, double>) return to_half(x);
    else if constexpr (same<To, Half>) return to_half((float)x);
    else if constexpr (same<To, BFloat>) return to_bfloat((float)x);
    else if constexpr (same<To, Tf32>) return to_tf32((float)x);
    else if constexpr (is_float<From> && !is_float<To> && sizeof(To) < 8) return (To)(long long)x;
    else return (To)x;
}

// core/semirings.py defines the operators from PLUS_UNDER_MAX on.
enum Operator { ADD, MUL, MAX, MIN, LOGADDEXP, PLUS_UNDER_MAX, PLUS_UNDER_MIN, SATURATED_MUL, GUARDED_MUL, GUARDED_MAX };

template <class T> INLINE T saturated_sum(T a, T b, T zero) {
    const auto is_infinite = [](T x) { return x == highest<T>() || (x == lowest<T>() && x < 0); };
    // The range of a in which the sum does not overflow. An infinite b leaves only 0.
    // Most of this depends on only one of a and b, so a register tile computes it once for several terms.
    const T least = is_infinite(b) ? 0 : lowest<T>() - (b < 0 ? b : 0), most = is_infinite(b) ? 0 : highest<T>() - (b > 0 ? b : 0);
    const T raised = a > least ? a : least, sum = (raised < most ? raised : most) + b;
    return is_infinite(a) & !(is_infinite(b) & (b == zero)) ? a : sum;
}

// A product that has wrapped is off by at least the type's whole range, which a rough product in floats shows.
template <class T> INLINE T saturated_product(T a, T b) {
    const T wrapped = (unsigned long long)a * (unsigned long long)b;
    const float error = (float)a * (float)b - (float)wrapped, half = 1ull << (8 * sizeof(T) - 1);
    return error > half ? highest<T>() : error < -half ? lowest<T>() : wrapped;
}

template <class T> INLINE T guarded(T x) {
    if constexpr (is_float<T>) return x < 0 ? (T)__uint_as_float(0x7fc00000u) : x;
    else return x < 0 ? highest<T>() : x;
}

// Not inlined, since a register tile would repeat it hundreds of times.
template <class T> OUTLINED T log_add_exp(T a, T b) {
    const T gap = a == b ? 0 : a > b ? b - a : a - b;  // Equal infinities have no difference.
    if constexpr (sizeof(T) == 4) return (a > b ? a : b) + log1pf(expf(gap));
    else return (a > b ? a : b) + log1p(exp(gap));
}

template <Operator OP, class T> INLINE T apply(T a, T b) {
    if constexpr (same<T, Bool>) return {OP == ADD || OP == MAX ? a.byte || b.byte : a.byte && b.byte};
    else if constexpr (is_complex<T> && OP == ADD) return {a.re + b.re, a.im + b.im};
    else if constexpr (is_complex<T>) return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    else if constexpr (OP == LOGADDEXP) return log_add_exp(a, b);
    else if constexpr (OP == PLUS_UNDER_MAX) return saturated_sum(a, b, lowest<T>());
    else if constexpr (OP == PLUS_UNDER_MIN) return saturated_sum(a, b, highest<T>());
    else if constexpr (OP == SATURATED_MUL) return saturated_product(a, b);
    else if constexpr (OP == GUARDED_MUL) return apply<is_float<T> ? MUL : SATURATED_MUL>(guarded(a), guarded(b));
    else if constexpr (OP == GUARDED_MAX) return apply<MAX>(guarded(a), guarded(b));
    else if constexpr (OP == MAX && same<T, float>) return maximum(a, b);
    else if constexpr (OP == MIN && same<T, float>) return minimum(a, b);
    else if constexpr (OP == MAX) return a > b || a != a ? a : b;
    else if constexpr (OP == MIN) return a < b || a != a ? a : b;
    else if constexpr (is_float<T>) return OP == ADD ? a + b : a * b;
    // Unsigned, because only that is defined to wrap.
    else if constexpr (sizeof(T) == 8) return OP == ADD ? (unsigned long long)a + b : (unsigned long long)a * b;
    else return (T)(OP == ADD ? (unsigned)a + (unsigned)b : (unsigned)a * (unsigned)b);
}

template <Operator REDUCE, Operator COMBINE, class T> INLINE void accumulate(T& sum, T a, T b) {
    if constexpr (is_complex<T> && REDUCE == ADD && COMBINE == MUL) {
        sum.re = sum.re + a.re * b.re - a.im * b.im;  // four fused multiply-adds
        sum.im = sum.im + a.re * b.im + a.im * b.re;
    } else {
        sum = apply<REDUCE == GUARDED_MAX ? MAX : REDUCE>(sum, apply<COMBINE>(a, b));  // The term is guarded already.
    }
}

template <class T> INLINE T conjugated(T x, bool conjugate) {
    if constexpr (is_complex<T>) return {x.re, conjugate ? -x.im : x.im};
    else return x;
}

template <class T> INLINE T negated(T x, bool negate) {
    if constexpr (same<T, Bool>) return x;
    else if constexpr (is_complex<T>) return negate ? T{-x.re, -x.im} : x;
    else return negate ? (T)-x : x;
}

// An indirect kernel is given a table of addresses for each tensor, and runs once for each row of its grid.
template <class T> INLINE T* tensor_at(const void* address) {
    return (T*)(INDIRECT ? static_cast<void* const*>(address)[blockIdx.y] : address);
}

// The top byte of `tagged` is the number's place in Types; the rest is its address.
template <class T, class First, class... Types> INLINE T read_scalar(unsigned long long tagged, unsigned place = 0) {
    if constexpr (sizeof...(Types) > 0)
        if (tagged >> 56 != place) return read_scalar<T, Types...>(tagged, place + 1);
    return convert<T>(*reinterpret_cast<const First*>(tagged << 8 >> 8));
}

enum Scaling { UNSCALED, ALPHA, ALPHA_AND_BETA, FROM_DEVICE };

template <class T> struct alignas(16) Scalars {
    unsigned long long on_device[2];  // where alpha and beta are, or 0 for the value here
    T alpha, beta;

    // With their values; a beta that proves to be zero is dropped, so that the old result is not read.
    INLINE Scalars resolved(Scaling& scaling) const {
        Scalars known = *this;
        if constexpr (HAS_DEVICE_SCALARS) {
            if (on_device[0]) known.alpha = read_scalar<T, ALL_TYPES>(on_device[0]);
            if (on_device[1]) known.beta = read_scalar<T, ALL_TYPES>(on_device[1]);
            scaling = convert<Bool>(known.beta).byte ? ALPHA_AND_BETA : ALPHA;
        }
        return known;
    }

    // `old` is read only if beta is in use.
    template <class Out> INLINE Out finish(Scaling scaling, T value, const Out& old) const {
        if (scaling != UNSCALED) value = apply<MUL>(alpha, value);
        if (scaling == ALPHA_AND_BETA) value = apply<ADD>(value, apply<MUL>(beta, convert<T>(old)));
        return convert<Out>(value);
    }
};

// Whatever their type, the scalars take 48 bytes of a kernel's arguments.
template <class T> union ScalarBlock { Scalars<T> scalars; unsigned char bytes[48]; };
