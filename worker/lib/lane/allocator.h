/* A context's memory for its caller's tensors, which lanes send without a copy over RDMA. Any
 * thread may call. */
#pragma once

#include <pthread.h>

#include "common/net/verbs/fabric.h"

struct allocator {
    pthread_mutex_t mutex;
    void *blocks; /* a search tree */
};

#define ALLOCATOR_INIT ((struct allocator){.mutex = PTHREAD_MUTEX_INITIALIZER})

/* `fabric` may be NULL, and otherwise outlives the block. */
enum status allocator_take(struct allocator *allocator, struct fabric *fabric, size_t bytes,
                           void **memory, struct error *error);

/* Of the block that starts at `memory`; 0 if none does. */
size_t allocator_block_bytes(struct allocator *allocator, void *memory);
enum status allocator_give_back(struct allocator *allocator, void *memory, struct error *error);

/* Frees the blocks that are left. */
void allocator_close(struct allocator *allocator);
