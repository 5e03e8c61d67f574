/* The library's allocator, and buffers that are not what the call says. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenario.h"

enum {
    COUNT = 20000,
    ROUNDS = 8,
};

static void fork_a_child(void *memory)
{
    pid_t child = fork();
    if (child == 0)
        _Exit(msync(memory, 1, MS_ASYNC) == 0); /* which fails where nothing is mapped */
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* The values are written after a fork, which must not have moved the pages from under a NIC. */
static void sum_in_new_block(const struct rank *self, int round)
{
    void *memory = NULL;
    must(gradsum_alloc(self->job, COUNT * sizeof(int32_t), &memory));
    int32_t *values = memory;
    CHECK(values[0] == 0 && values[COUNT - 1] == 0);
    fork_a_child(memory);
    for (int i = 0; i < COUNT; i++)
        values[i] = i * round + self->rank;
    must(gradsum_allreduce(self->job, values, values, COUNT, GRADSUM_I32, GRADSUM_SUM, NULL, NULL));
    for (int i = 0; i < COUNT; i++)
        CHECK(values[i] == self->size * i * round + self->size * (self->size - 1) / 2);

    CHECK(gradsum_free(self->job, values + 1) == GRADSUM_ERROR_ARGUMENT);
    must(gradsum_free(self->job, memory));
    CHECK(gradsum_free(self->job, memory) == GRADSUM_ERROR_ARGUMENT);
    CHECK(strstr(gradsum_last_error(), "has been freed"));
}

static gradsum_status sum_bytes(gradsum_context *job, const char *input, char *output,
                                uint64_t count)
{
    return gradsum_allreduce(job, input, output, count, GRADSUM_U8, GRADSUM_SUM, NULL, NULL);
}

/* For two ranks or more. */
void run_wrong_buffers(const struct rank *self)
{
    gradsum_context *job = self->job;
    const uint64_t page = (uint64_t)getpagesize();
    char *writable =
        mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *constant = writable + page, *closed = constant + page;
    CHECK(writable != MAP_FAILED);
    memset(writable, 1, 2 * page);
    CHECK(mprotect(constant, page, PROT_READ) == 0 && mprotect(closed, page, PROT_NONE) == 0);
    char *spare = allocate(2);

    REFUSED(sum_bytes(job, closed, spare, 1), "is not in host memory");
    REFUSED(sum_bytes(job, spare, closed + 1, 1), "is not in host memory");
    REFUSED(sum_bytes(job, constant, constant, 1), "is read-only");
    REFUSED(sum_bytes(job, closed - 1, spare, 2), "is shorter than 2 bytes");
    REFUSED(gradsum_allgather(job, spare, constant - 1, 1, GRADSUM_U8, NULL, NULL),
            "is shorter than");
    must(sum_bytes(job, constant, writable, page));
    CHECK(writable[0] == self->size && writable[page - 1] == self->size);

    /* Looking at an output must not change it, nor the bytes beside it. */
    must(sum_bytes(job, constant, writable + 1, 1));
    CHECK(memcmp(writable, writable + 4, 4) == 0);
    CHECK(munmap(writable, 3 * page) == 0);
    REFUSED(sum_bytes(job, writable, writable, 1), "is not in host memory");
    free(spare);
}

/* Rank 0's sum is unfinished for as long as the others have not passed the barrier. */
static void free_while_in_use(const struct rank *self)
{
    void *memory = NULL;
    gradsum_handle *handle = NULL;
    must(gradsum_alloc(self->job, 100, &memory));
    char *last = (char *)memory + 99;
    if (self->rank != 0)
        must(gradsum_barrier(self->job, NULL, NULL));
    must(gradsum_push_pull(self->job, "w", last, last, 1, GRADSUM_U8, GRADSUM_SUM, NULL, &handle));
    if (self->rank == 0 && self->size > 1) {
        REFUSED(gradsum_free(self->job, memory), "is still in use by the push_pull of \"w\"");
        must(gradsum_barrier(self->job, NULL, NULL));
    }
    finish(handle);
    must(gradsum_free(self->job, memory));
}

void run_memory(const struct rank *self)
{
    void *memory = &memory;
    CHECK(gradsum_alloc(self->job, SIZE_MAX, &memory) == GRADSUM_ERROR_MEMORY && !memory);
    CHECK(gradsum_alloc(self->job, 1, NULL) == GRADSUM_ERROR_ARGUMENT);
    must(gradsum_free(self->job, NULL));
    must(gradsum_alloc(self->job, 0, &memory)); /* left to gradsum_finalize() */
    for (int round = 0; round < ROUNDS; round++)
        sum_in_new_block(self, round);
    free_while_in_use(self);
}
