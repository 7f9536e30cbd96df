// Division by an extent that is known only at run time, as core/formulas.py's `reciprocal` prepares it.
struct Divisor {
    unsigned extent, magic, shift;

    // Takes the fastest digit off a number below 2^31.
    INLINE unsigned take(unsigned& number) const {
        const unsigned rest = (number + __umulhi(number, magic)) >> shift, digit = number - rest * extent;
        return number = rest, digit;
    }
};
