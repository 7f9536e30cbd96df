// What the printed descriptions of the tensors refer to.
template <class...> struct List {};

struct Arguments {
    ScalarBlock<Sum> block;
    void* tensors[INPUTS + 1];
    unsigned char* workspace;
};

// A tensor map, with its strides in bytes. One box covers `strip` of the tile's own index.
struct Map {
    unsigned extents[5], box[5];
    unsigned long long strides[5];
    unsigned strip;
};

INLINE unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }
