// The instructions of a pointwise step that only move elements, or convert them.
INLINE char *lanes_of(const Box *box, Word operand) { return box->lanes + (operand >> 1) * box->register_bytes; }

// A uniform register's one chunk is repeated for every point.
static const char *every_lane(const Box *box, Word operand, Word size) {
    char *lanes = box->registers[operand >> 1];
    for (Word at = CHUNK_BYTES; operand & 1 && at < box->points * size; at += CHUNK_BYTES) memcpy(lanes + at, lanes, CHUNK_BYTES);
    return lanes;
}

// A vector of elements that lie so many bytes apart.
INLINE Bytes gathered(const char *first, Word step, Word size) {
#define GATHERED(Part)                                                                                     \
    ({                                                                                                     \
        VECTOR_OF(Part, VECTOR_BYTES) parts;                                                               \
        const Word each = size / (Word)sizeof(Part);                                                       \
        UNROLLED for (Word n = 0; n < VECTOR_BYTES / (Word)sizeof(Part); n++) {                            \
            Part part;                                                                                     \
            memcpy(&part, first + n / each * step + n % each * (Word)sizeof part, sizeof part);            \
            parts[n] = part;                                                                               \
        }                                                                                                  \
        (Bytes) parts;                                                                                     \
    })
    return size == 1 ? GATHERED(uint8_t) : size == 2 ? GATHERED(uint16_t) : size == 4 ? GATHERED(uint32_t) : GATHERED(uint64_t);
#undef GATHERED
}

// Copies between a register and a tensor. A run's last vector may overlap the one before it.
INLINE void move_lanes(const Runs *runs, const Word *table, char *tensor, char *lanes, Word size, bool is_load) {
    const Word count = runs->count, length = runs->length, step = runs->stride * size, bytes = length * size;
    const Word last = bytes - VECTOR_BYTES;
#define EACH_RUN(statement) for (Word r = 0; r < count; r++, lanes += bytes) { char *run = tensor + table[r]; statement; }
#define EACH_VECTOR(statement) for (Word next = 0, at; at = least(next, last), next < bytes; next += VECTOR_BYTES) statement
    if (length == 1) {
        _Pragma("GCC unroll 4") EACH_RUN(memcpy(is_load ? lanes : run, is_load ? run : lanes, (size_t)size))
    } else if (is_load && !step) {  // A register has a vector to spare.
        EACH_RUN(const Bytes same = gathered(run, 0, size); for (Word at = 0; at < bytes; at += VECTOR_BYTES) store(lanes + at, same))
    } else if (last >= 0 && step == size) {
        EACH_RUN(EACH_VECTOR(store((is_load ? lanes : run) + at, load((is_load ? run : lanes) + at))))
    } else if (last >= 0 && is_load && size >= 4) {
        EACH_RUN(EACH_VECTOR(store(lanes + at, gathered(run + at * runs->stride, step, size))))
    } else {
        EACH_RUN(_Pragma("GCC unroll 4") for (Word n = 0; n < length; n++)
                     memcpy(is_load ? lanes + n * size : run + n * step, is_load ? run + n * step : lanes + n * size, (size_t)size))
    }
#undef EACH_RUN
#undef EACH_VECTOR
}

INLINE void move_elements(const Box *box, const Operation *operation, Word size) {
    const Word *operands = operation->operands;
    char *lanes = lanes_of(box, operands[0]), **own = &box->registers[operands[0] >> 1];
    const bool is_number = operation->operation == NUMBER;
    const Runs *runs = &box->runs[is_number ? 0 : operands[1]];
    char *tensor = is_number ? (char *)(operands + 1) : box->tensors[operands[1]] + operands[2];
    if (operation->operation == STORE) {
        move_lanes(runs, box->words + runs->table, tensor, (char *)every_lane(box, operands[0], size), size, false);
    } else if (operands[0] & 1) {
        const Bytes same = gathered(tensor, 0, size);
        UNROLLED for (int at = 0; at < CHUNK_BYTES; at += VECTOR_BYTES) store((*own = lanes) + at, same);
    } else if (runs->count == 1 && runs->stride == 1 && box->points * size % CHUNK_BYTES == 0 && box->points % 16 == 0) {
        *own = tensor;
    } else {
        move_lanes(runs, box->words + runs->table, tensor, *own = lanes, size, true);
    }
}

static void move_or_convert(const Box *box, const Operation *operation) {
    const Word *operands = operation->operands;
    if (operation->operation == CONVERT) {
        char *target = box->registers[operands[0] >> 1] = lanes_of(box, operands[0]);
        return conversions[operands[3]].convert(every_lane(box, operands[1], operands[2]), target, (box->points + 15) & ~15);
    }
    switch (operation->type) {
    case 1: return move_elements(box, operation, 1);
    case 2: return move_elements(box, operation, 2);
    case 4: return move_elements(box, operation, 4);
    case 8: return move_elements(box, operation, 8);
    default: return move_elements(box, operation, 16);
    }
}
