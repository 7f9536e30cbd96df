// Stands in for hopper.cuh, as NVIDIA's manual defines each instruction.
// What is asynchronous happens as late as it may, so that a missing wait shows.
constexpr bool HAS_TENSOR_MAPS = true;

inline void let_others_run() { swapcontext(&fibres[threadIdx.x], &scheduler); }
inline unsigned shared_address(const void* pointer) { return (const unsigned char*)pointer - shared_memory + 16; }
inline unsigned char* at_address(unsigned address) { return shared_memory + address - 16; }
inline unsigned same_in_warp(unsigned value) { return value; }
inline void meet_warp() { warp_barriers[threadIdx.x / 32].wait(32); }
static Barrier named_barriers[16];
inline void meet(unsigned barrier, unsigned threads) { named_barriers[barrier].wait(threads); }
inline void pass(unsigned barrier, unsigned threads) {
    if (++named_barriers[barrier].waiting == threads) named_barriers[barrier].waiting = 0, named_barriers[barrier].generation++;
}
inline bool meet_and_ask(unsigned barrier, unsigned threads, bool mine) {
    static unsigned last_yes[16];
    const unsigned meeting = named_barriers[barrier].generation + 1;
    if (mine) last_yes[barrier] = meeting;
    meet(barrier, threads);
    const bool any = last_yes[barrier] == meeting;
    meet(barrier, threads);
    return any;
}
template <int> void keep_registers() {}
template <int> void take_registers() {}
inline void publish_shared() {}
inline void fetch_ahead(const void*) {}
inline void finish_copies() {}
inline void pin(float&) {}
inline void pin(unsigned&) {}

struct alignas(8) Gate {
    int bytes;
    unsigned short pending, arrivals : 15, parity : 1;

    void settle() { if (!pending && !bytes) pending = arrivals, parity ^= 1; }
    void prepare(unsigned count) { bytes = 0, pending = arrivals = count, parity = 0; }
    void arrive() { faults += !pending--, settle(); }
    void arrive_expecting(unsigned count) { bytes += count, arrive(); }
    void arrive_after_copies() { let_others_run(), commit_copies(), await_copies<0>(), arrive(); }
    void receive(unsigned count) { bytes -= count, settle(); }
    void await(unsigned ended) { while (parity == ended) let_others_run(); }
};

template <int BYTES> void copy_or_clear(void* shared, const void* global, bool is_inside) {
    alignas(16) static const char zeros[16] = {};
    copy_async<BYTES, false, false>((char*)shared, 0, is_inside ? (const char*)global : zeros, true);
}
inline void copy_block(void* shared, const void* global, unsigned bytes, Gate& gate) {
    faults += (shared_address(shared) | (size_t)global | bytes) % 16 != 0;
    memcpy(shared, global, bytes), gate.receive(bytes);
}

inline unsigned swizzled(unsigned address, unsigned width) { return address ^ (address >> 7) % (width / 16) << 4; }

struct HostMap { struct { unsigned extents[5], box[5]; unsigned long long strides[5]; } map; const char* tensor; unsigned swizzle; };
template <class Side> void make_map(void* map, void*, const void* tensor) {
    faults += (size_t)map % 128 != 0 || (size_t)tensor % 16 != 0 || Side::MAP.box[0] * 2 != Side::SWIZZLE;
    for (int n = 0; n < 5; n++) faults += Side::MAP.box[n] > 256 || (n && Side::MAP.strides[n] % 16);
    *(HostMap*)map = {{}, (const char*)tensor, Side::SWIZZLE};
    memcpy(map, &Side::MAP, sizeof(HostMap::map));
}
inline void copy_box(void* shared, const void* map, const unsigned (&at)[5], Gate& gate) {
    const auto& [shape, tensor, swizzle] = *(const HostMap*)map;
    const unsigned count = shape.box[0] * shape.box[1] * shape.box[2] * shape.box[3] * shape.box[4];
    faults += shared_address(shared) % 128 != 0 || at[0] % 8 != 0;
    for (unsigned i = 0; i < count; i++) {
        const char* from = tensor;
        bool is_inside = true;
        for (unsigned n = 0, rest = i; n < 5; rest /= shape.box[n++]) {
            const unsigned index = at[n] + rest % shape.box[n];
            is_inside &= index < shape.extents[n], from += index * (n ? shape.strides[n] : 2);
        }
        *(short*)at_address(swizzled(shared_address(shared) + 2 * i, swizzle)) = is_inside ? *(const short*)from : 0;
    }
    gate.receive(2 * count);
}

template <class T> unsigned rounded_pair(float x, float y, T) { return convert<T>(x).bits | (unsigned)convert<T>(y).bits << 16; }

template <bool ACROSS> void read_terms(unsigned long long descriptor, unsigned line, float (&terms)[16]) {
    const unsigned start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
    const unsigned width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16, second_eight = width == 16 ? leading : 16;
    faults += ACROSS && (width == 16 || stride % (8 * width));
    for (unsigned k = 0; k < 16; k++) {
        const unsigned offset = ACROSS ? line * 2 / width * leading + line * 2 % width + k / 8 * stride + k % 8 * width
                                       : line / 8 * stride + line % 8 * width + k / 8 * second_eight + k % 8 * 2;
        terms[k] = widen(*(const Factor*)at_address(swizzled(start + offset, width)));
    }
}

// The manual leaves the rounding open. In this model every term is cut 25 bits below the largest one's
// leading bit, those are added exactly and so in no order, and the total is cut to a float.
inline float added_at_once(float sum, const float (&row)[16], const float (&column)[16]) {
    double terms[17], plain = terms[16] = sum, largest = __builtin_fabs(sum);
    for (unsigned k = 0; k < 16; k++) {
        plain += terms[k] = (double)row[k] * column[k];
        if (__builtin_fabs(terms[k]) > largest) largest = __builtin_fabs(terms[k]);
    }
    if (largest == 0 || plain - plain != 0) return plain;
    const double scale = ldexp(1, 25 - ilogb(largest));
    long long total = 0;
    for (double term : terms) total += (long long)(term * scale);
    return bits_as<double>(bits_as<unsigned long long>(total / scale) >> 29 << 29);
}

struct Pending { void (*run)(Pending&); float* sums; unsigned long long left, right; float rows[2][16]; bool adds; unsigned group; };
static struct { Pending products[64]; unsigned first, end, group; } started[MAX_THREADS];

template <bool IN_SHARED, bool LEFT_ACROSS, bool RIGHT_ACROSS, unsigned BLOCKS> void run_product(Pending& product) {
    for (unsigned h = 0; IN_SHARED && h < 2; h++)
        read_terms<LEFT_ACROSS>(product.left, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h, product.rows[h]);
    for (unsigned n = 0; n < 2 * BLOCKS; n++) {
        float column[16];
        read_terms<RIGHT_ACROSS>(product.right, n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2, column);
        for (unsigned h = 0; h < 2; h++) {
            float& sum = product.sums[n / 2 * 4 + 2 * h + n % 2];
            sum = added_at_once(product.adds ? sum : 0, product.rows[h], column);
        }
    }
}
inline Pending& enqueue(Pending product) {
    auto& queue = started[threadIdx.x];
    product.group = queue.group;
    return queue.products[queue.end++ % 64] = product;
}
template <bool LEFT_ACROSS, bool RIGHT_ACROSS, unsigned BLOCKS>
void start_product(float (&sums)[BLOCKS][4], unsigned long long left, unsigned long long right, bool adds) {
    enqueue({run_product<true, LEFT_ACROSS, RIGHT_ACROSS, BLOCKS>, sums[0], left, right, {}, adds});
}
template <bool RIGHT_ACROSS, unsigned BLOCKS>
void start_product(float (&sums)[BLOCKS][4], const unsigned (&left)[4], unsigned long long right, bool adds) {
    static unsigned fragments[MAX_THREADS][4];
    memcpy(fragments[threadIdx.x], left, sizeof left);
    meet_warp();
    Pending& product = enqueue({run_product<false, false, RIGHT_ACROSS, BLOCKS>, sums[0], 0, right, {}, adds});
    for (unsigned h = 0; h < 2; h++)
        for (unsigned k = 0; k < 16; k++)
            product.rows[h][k] = widen(Factor{(unsigned short)(fragments[threadIdx.x / 4 * 4 + k % 8 / 2][k / 8 * 2 + h] >> k % 2 * 16)});
    meet_warp();
}
inline void begin_products() {}
inline void commit_products() { started[threadIdx.x].group++; }
template <int PENDING> void await_products() {
    for (auto& queue = started[threadIdx.x]; queue.first != queue.end; queue.first++) {
        Pending& product = queue.products[queue.first % 64];
        if (product.group + PENDING >= queue.group) break;
        product.run(product);
    }
}
