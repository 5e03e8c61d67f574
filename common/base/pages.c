#include "common/base/pages.h"

#include <sys/mman.h>

void *pages_map(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_DONTFORK);
    return memory;
}

void pages_unmap(void *memory, size_t bytes)
{
    if (memory)
        munmap(memory, bytes);
}
