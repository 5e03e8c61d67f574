#include "worker/apps/bert/cpu/memory.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "common/base/util.h"

#define HUGE_PAGE (2 * MIB)

/* A huge page is also contiguous in physical memory, so its lines spread evenly over the caches. */
void *memory_allocate(uint64_t bytes)
{
    uint64_t alignment = bytes >= HUGE_PAGE / 4 ? HUGE_PAGE : 256;
    bytes = round_up(bytes, alignment);
    void *memory = aligned_alloc(alignment, bytes);
    if (memory && alignment == HUGE_PAGE)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}
