/* The library's allocator. */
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

void run_memory(const struct rank *self)
{
    void *memory = &memory;
    CHECK(gradsum_alloc(self->job, SIZE_MAX, &memory) == GRADSUM_ERROR_MEMORY && !memory);
    CHECK(gradsum_alloc(self->job, 1, NULL) == GRADSUM_ERROR_ARGUMENT);
    must(gradsum_free(self->job, NULL));
    must(gradsum_alloc(self->job, 0, &memory)); /* left to gradsum_finalize() */
    for (int round = 0; round < ROUNDS; round++)
        sum_in_new_block(self, round);
}
