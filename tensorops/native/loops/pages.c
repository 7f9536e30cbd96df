// Has the system map a new result's pages before a step writes them. A job is the part within one huge page.
// One request for many small pages takes half as long as a fault for each.
// A huge page is cleared once for every thread that meets it at the same time, so only one thread should.
#define _DEFAULT_SOURCE
#include "loops.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

// Older headers lack the name. Linux knows it from 5.14 on, and before that only the write below maps a page.
enum { POPULATE_WRITE = 23 };

void map_pages(const Call *call, Word job) {
    const Pages *pages = (const Pages *)call->program;
    const Word address = (Word)call->addresses[pages->address], page_bytes = sysconf(_SC_PAGESIZE);
    const Word huge_page = (address / HUGE_PAGE_BYTES + job) * HUGE_PAGE_BYTES;
    const Word start = job ? huge_page : (address / page_bytes + 1) * page_bytes;
    const Word end = least(huge_page + HUGE_PAGE_BYTES, (address + pages->bytes) / page_bytes * page_bytes);
    if (start >= end) return;
    // A heap grows at its end, so the last page tells whether the memory is new.
    unsigned char state;
    const bool is_new = !mincore((void *)(end - page_bytes), 1, &state) && !(state & 1);
    *(char *)start = 0;
    if (is_new) madvise((void *)start, (size_t)(end - start), POPULATE_WRITE);
}
#else
void map_pages(const Call *call, Word job) { (void)call, (void)job; }
#endif
