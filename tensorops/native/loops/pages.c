// Has the system map a new result's pages before a step writes them, one huge page's worth at a time.
// One request for many small pages takes half as long as a fault for each.
// A huge page is cleared once for every thread that meets it at the same time, so only one thread should.
#define _DEFAULT_SOURCE
#include "loops.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

// Older headers lack the name. Linux knows it from 5.14 on, and before that only the write below maps a page.
enum { POPULATE_WRITE = 23 };

bool map_pages(const Call *call, Word part) {
    const Word address = (Word)call->addresses[call->program->result], page_bytes = sysconf(_SC_PAGESIZE);
    const Word huge_page = (address / HUGE_PAGE_BYTES + part) * HUGE_PAGE_BYTES;
    const Word last = (address + call->program->mapped_bytes) / page_bytes * page_bytes;
    const Word start = part ? huge_page : (address / page_bytes + 1) * page_bytes;
    const Word end = least(huge_page + HUGE_PAGE_BYTES, last);
    // A heap grows at its end, so the last page tells whether the memory is new.
    unsigned char state;
    if (start < end && !mincore((void *)(end - page_bytes), 1, &state) && !(state & 1))
        madvise((void *)start, (size_t)(end - start), POPULATE_WRITE);
    // Other threads may be writing the result by now, so this write must change nothing.
    if (start < end) __atomic_fetch_or((volatile char *)start, 0, __ATOMIC_RELAXED);
    return end < last;
}
#else
bool map_pages(const Call *call, Word part) { return (void)call, (void)part, false; }
#endif
