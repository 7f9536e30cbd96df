// The loops in vectors of 16 bytes, which every x86-64 and every 64-bit Arm has.
#define VECTOR_BYTES 16
#define LOOPS portable_loops
#include "instruction_set.h"
