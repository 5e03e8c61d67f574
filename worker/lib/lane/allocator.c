#include "worker/lib/lane/allocator.h"

#include <search.h>
#include <stdlib.h>

#include "common/base/pages.h"

struct block {
    void *memory;
    size_t bytes;
    struct fabric *fabric;
};

static int compare_blocks(const void *one, const void *other)
{
    uintptr_t a = (uintptr_t)((const struct block *)one)->memory;
    uintptr_t b = (uintptr_t)((const struct block *)other)->memory;
    return (a > b) - (a < b);
}

static void free_block(void *item)
{
    struct block *block = item;
    fabric_withdraw(block->fabric, block->memory);
    pages_unmap(block->memory, block->bytes);
    free(block);
}

static enum status add_block(struct allocator *allocator, struct block *block, struct error *error)
{
    if (!block->memory)
        return FAIL(error, STATUS_MEMORY, "out of memory for %zu bytes", block->bytes);
    TRY(fabric_register(block->fabric, block->memory, block->bytes, error));
    pthread_mutex_lock(&allocator->mutex);
    bool added = tsearch(block, &allocator->blocks, compare_blocks);
    pthread_mutex_unlock(&allocator->mutex);
    return added ? STATUS_OK : FAIL_MEMORY(error, "an allocation");
}

enum status allocator_take(struct allocator *allocator, struct fabric *fabric, size_t bytes,
                           void **memory, struct error *error)
{
    struct block *block = malloc(sizeof *block);
    if (!block)
        return FAIL_MEMORY(error, "an allocation");
    bytes = max_u64(bytes, 1);
    *block = (struct block){pages_map_dense(bytes), bytes, fabric};
    enum status status = add_block(allocator, block, error);
    if (status == STATUS_OK)
        *memory = block->memory;
    else
        free_block(block);
    return status;
}

static struct block *find_block(const struct allocator *allocator, void *memory)
{
    struct block **found =
        tfind(&(struct block){.memory = memory}, &allocator->blocks, compare_blocks);
    return found ? *found : NULL;
}

size_t allocator_block_bytes(struct allocator *allocator, void *memory)
{
    pthread_mutex_lock(&allocator->mutex);
    const struct block *block = find_block(allocator, memory);
    size_t bytes = block ? block->bytes : 0;
    pthread_mutex_unlock(&allocator->mutex);
    return bytes;
}

enum status allocator_give_back(struct allocator *allocator, void *memory, struct error *error)
{
    pthread_mutex_lock(&allocator->mutex);
    struct block *block = find_block(allocator, memory);
    if (block)
        tdelete(block, &allocator->blocks, compare_blocks);
    pthread_mutex_unlock(&allocator->mutex);
    if (!block)
        return FAIL(error, STATUS_ARGUMENT,
                    "%p is not from this context's gradsum_alloc(), or has been freed", memory);
    free_block(block);
    return STATUS_OK;
}

void allocator_close(struct allocator *allocator)
{
    tdestroy(allocator->blocks, free_block);
    pthread_mutex_destroy(&allocator->mutex);
}
