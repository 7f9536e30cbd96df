// The operations of a pointwise step, with the special values that NumPy gives.
template <class T> INLINE T from_bits(unsigned long long low, unsigned long long high) {
    const union { unsigned long long words[2]; T value; } both = {{low, high}};
    return both.value;
}

// The compiler must not join a product to the sum that follows it, or equal products would not cancel.
INLINE float multiplied(float a, float b) { return __fmul_rn(a, b); }
INLINE double multiplied(double a, double b) { return __dmul_rn(a, b); }
template <class T> INLINE T multiplied(T a, T b) { return apply<MUL>(a, b); }
template <class R> INLINE Complex<R> multiplied(Complex<R> a, Complex<R> b) {
    return {multiplied(a.re, b.re) - multiplied(a.im, b.im), multiplied(a.re, b.im) + multiplied(a.im, b.re)};
}

template <class T> INLINE T plus_product(T sum, T a, T b) {
    accumulate<ADD, MUL>(sum, a, b);
    return sum;
}

template <class T> INLINE T magnitude(T x) {
    if constexpr (is_float<T>) return fabs(x);
    else if constexpr (same<T, Bool>) return x;
    else return negated(x, x < 0);
}
template <class R> INLINE R magnitude(Complex<R> z) { return hypot(z.re, z.im); }

template <class T> INLINE T quotient(T a, T b) { return a / b; }
// Smith's method.
template <class R> INLINE Complex<R> quotient(Complex<R> a, Complex<R> b) {
    const bool is_real_larger = fabs(b.re) >= fabs(b.im);
    const R large = is_real_larger ? b.re : b.im, small = is_real_larger ? b.im : b.re;
    if (large == 0 && small == 0) return {a.re / fabs(large), a.im / fabs(large)};
    const R ratio = small / large, scale = 1 / (large + small * ratio);
    if (is_real_larger) return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
    return {(a.re * ratio + a.im) * scale, (a.im * ratio - a.re) * scale};
}

template <class T> INLINE T root(T x) { return sqrt(x); }
template <class R> OUTLINED Complex<R> root(Complex<R> z) {
    if (fabs(z.im) == highest<R>()) return {highest<R>(), z.im};
    if (z.re == 0 && z.im == 0) return {0, z.im};
    // The square is scaled by an even power of two, so that it neither overflows nor loses digits.
    const R largest = fmax(fabs(z.re), fabs(z.im)), scale = largest > 1 ? R(0.25) : R(1 << 30);
    const R re = z.re * scale * scale, im = z.im * scale * scale;
    const R large = fabs(re) == highest<R>() ? highest<R>() : sqrt((fabs(re) + hypot(re, im)) / 2) / scale;
    const R small = fabs(z.im) / (2 * large);
    return z.re < 0 ? Complex<R>{small, copysign(large, z.im)} : Complex<R>{large, copysign(small, z.im)};
}

template <class T> INLINE T exponential(T x) { return exp(x); }
template <class R> OUTLINED Complex<R> exponential(Complex<R> z) {
    if (z.im == 0) return {exp(z.re), z.im};
    const bool has_angle = fabs(z.im) < highest<R>();
    if (!has_angle && z.re == lowest<R>()) return {0, 0};
    if (!has_angle && z.re == highest<R>()) return {z.re, z.im - z.im};
    const R half = exp(z.re / 2);  // The whole could overflow where its product with a cosine does not.
    return {half * cos(z.im) * half, half * sin(z.im) * half};
}

template <class T> INLINE T power(T a, T b) { return pow(a, b); }
template <class R> OUTLINED Complex<R> power(Complex<R> a, Complex<R> b) {
    if (b.re == 0 && b.im == 0) return {1, 0};
    const R nan = __uint_as_float(0x7fc00000u);
    if (a.re == 0 && a.im == 0) return b.re > 0 ? Complex<R>{0, 0} : Complex<R>{nan, nan};
    return exponential(multiplied(b, Complex<R>{log(magnitude(a)), atan2(a.im, a.re)}));
}
