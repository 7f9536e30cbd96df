// Filling a slot in shared memory with one step's tile of an operand.

// Times this scale, the least float32 is a normal bfloat16, so that three pieces hold every bit of any number.
constexpr float PIECE_SCALE = 0x1p24f;

// Each piece is what the ones before it have left over, rounded. An infinity, or an overflow, leaves NaN.
INLINE void split(float x, float y, unsigned (&pieces)[PIECES]) {
    EACH(p, PIECES) {
        pieces[p] = rounded_pair(x, y, BFloat{});
        x -= __uint_as_float(pieces[p] << 16), y -= __uint_as_float(pieces[p] & 0xffff0000u);
    }
}

// An element's offset in bytes from the slot's start. A swizzled tile has 16-bit numbers, laid out as wgmma reads them.
template <class Side> INLINE unsigned place(unsigned own, unsigned term) {
    const unsigned along = Side::TERMS_FIRST ? term : own, line = Side::TERMS_FIRST ? own : term;
    if constexpr (constexpr unsigned WIDTH = Side::SWIZZLE; WIDTH == 16) {
        return term / 8 * Side::OCTET_BYTES + own * 16 + term % 8 * 2;
    } else if constexpr (WIDTH > 0) {
        const unsigned plain = along * 2 / WIDTH * (DEPTH * WIDTH) + line * WIDTH + along * 2 % WIDTH;
        return plain ^ (plain >> 7) % (WIDTH / 16) << 4;
    } else {
        return (line * Side::PITCH + along) * sizeof(Sum);
    }
}

// The pieces of eight real numbers that lie side by side.
template <class Side> INLINE void put_pieces(unsigned char* slot, unsigned own, unsigned term, const float (&x)[8]) {
    unsigned pairs[4][PIECES];
    EACH(i, 4) split(x[2 * i] * PIECE_SCALE, x[2 * i + 1] * PIECE_SCALE, pairs[i]);
    EACH(p, PIECES)
        *reinterpret_cast<Vector<unsigned, 4>*>(slot + p * Side::PIECE_BYTES + place<Side>(own, term)) = {{pairs[0][p], pairs[1][p], pairs[2][p], pairs[3][p]}};
}

template <class Side> using Gathered = Share<Side, typename Side::Tensors>;

template <class Side> INLINE void put(unsigned char* slot, const Gathered<Side>& share) {
    using W = Walk<Side>;
    EACH(n, W::COUNT) if (W::has(n)) {
        const unsigned own = W::own(n), term = W::term(n);
        if constexpr (Side::SWIZZLE == 0) {
            Vector<Sum, W::RUN> run;
            EACH(e, W::RUN) run.at[e] = convert<Sum>(share.at(n, e));
            *reinterpret_cast<Vector<Sum, W::RUN>*>(slot + place<Side>(own, term)) = run;
        } else if constexpr (METHOD == AS_HALVES) {
            Vector<unsigned, 4> run;
            EACH(i, 4) {
                const auto x = share.at(n, 2 * i), y = share.at(n, 2 * i + 1);
                if constexpr (sizeof x == 2) run.at[i] = x.bits | (unsigned)y.bits << 16;
                else run.at[i] = rounded_pair(x, y, Factor{});
            }
            *reinterpret_cast<Vector<unsigned, 4>*>(slot + place<Side>(own, term)) = run;
        } else if constexpr (PARTS == 1) {
            float run[8];
            EACH(e, 8) run[e] = convert<float>(share.at(n, e));
            put_pieces<Side>(slot, own, term, run);
        } else {
            // As a real matrix, x + iy has the rows (x, y) and (-y, x).
            float first[8], second[8];
            EACH(e, 4) {
                const auto z = convert<Complex<float>>(share.at(n, e));
                const float y = Side::TERMS_FIRST ? -z.im : z.im;
                first[2 * e] = z.re, first[2 * e + 1] = y, second[2 * e] = -y, second[2 * e + 1] = z.re;
            }
            put_pieces<Side>(slot, 2 * own, 2 * term, first);
            put_pieces<Side>(slot, 2 * own + Side::TERMS_FIRST, 2 * term + !Side::TERMS_FIRST, second);
        }
    }
}

template <class Side> constexpr Loader LOADER = Side::HAS_MAP && HAS_TENSOR_MAPS ? MAPPED : Side::LOADER;
template <class Side> constexpr bool IN_BULK = LOADER<Side> == MAPPED || LOADER<Side> == PACKED;
template <Loader KIND> constexpr bool ANY = LOADER<Left> == KIND || LOADER<Right> == KIND || LOADER<Onward> == KIND;
constexpr bool ANY_IN_BULK = ANY<MAPPED> || ANY<PACKED>;

// A packed operand lies in the workspace as the contents of one slot after another.
// If the whole batch has the same matrix, it lies there once.
template <class Side> INLINE unsigned char* packed(const Arguments& arguments, Corner corner) {
    const unsigned matrix = Side::MATRICES > 1 ? corner.batch : 0;
    const unsigned number = (matrix * Side::OWN_TILES + corner.own / Side::OWN) * Side::STEPS + corner.term / Side::TERMS;
    return arguments.workspace + Side::WORKSPACE_OFFSET + (unsigned long long)number * Side::BYTES;
}
template <class Side> INLINE unsigned char* map_of(const Arguments& arguments) {
    return arguments.workspace + Side::WORKSPACE_OFFSET + blockIdx.x * 128;
}

// Starts whatever lands by itself. Only the first warp is needed for a copy in bulk.
template <class Side> INLINE void start_loading(unsigned char* slot, const Arguments& arguments, Corner corner, Gate& full) {
    using W = Walk<Side>;
    if constexpr (LOADER<Side> == PACKED) {
        if (threadIdx.x == 0) copy_block(slot, packed<Side>(arguments, corner), Side::BYTES, full);
    } else if constexpr (LOADER<Side> == MAPPED) {
        if (threadIdx.x == 0) EACH(strip, Side::OWN / Side::MAP.strip) {
            constexpr unsigned STRIP = Side::MAP.strip;
            unsigned at[5];
            Side::coordinates(corner.batch, corner.own + strip * STRIP, corner.term, at);
            copy_box(slot + strip * STRIP * DEPTH * 2, map_of<Side>(arguments), at, full);
        }
    } else if constexpr (LOADER<Side> == COPIED) {
        using Tensor = typename Side::First;
        EACH(n, W::COUNT) if (W::has(n))
            copy_or_clear<W::RUN * sizeof(typename Tensor::Type)>(
                slot + place<Side>(W::own(n), W::term(n)), W::template address<Tensor>(arguments, corner, n), W::is_inside(corner, n));
    }
}
