#include "common/base/pages.h"

#include <limits.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/util.h"

#define HUGE_PAGE_BYTES (2 * MIB)

void *pages_map(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_DONTFORK);
    return memory;
}

/* Maps one huge page too many, and keeps the part that starts on one. */
void *pages_map_dense(size_t bytes)
{
    if (bytes < HUGE_PAGE_BYTES || bytes > SIZE_MAX / 2)
        return pages_map(bytes);
    size_t used = round_up(bytes, (size_t)getpagesize());
    char *mapped = pages_map(used + HUGE_PAGE_BYTES);
    if (!mapped)
        return NULL;
    size_t before = -(uintptr_t)mapped % HUGE_PAGE_BYTES;
    if (before > 0)
        munmap(mapped, before);
    munmap(mapped + before + used, HUGE_PAGE_BYTES - before);
    madvise(mapped + before, used, MADV_HUGEPAGE);
    return mapped + before;
}

void pages_prefer_node(void *memory, size_t bytes, int node)
{
    if (node >= 0 && node < LONG_BIT)
        syscall(SYS_mbind, memory, bytes, MPOL_PREFERRED, &(unsigned long){1UL << node},
                LONG_BIT + 1UL, 0U);
}

void pages_unmap(void *memory, size_t bytes)
{
    if (memory)
        munmap(memory, bytes);
}
