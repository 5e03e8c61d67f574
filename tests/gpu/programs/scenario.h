/* `gpu-scenario NAME` is one rank of a job whose tensors are on a GPU, real or simulated. It exits
 * with 1 after an error from the library, which it prints, and with 3 when a check fails. */
#pragma once

#include <gradsum.h>
#include <stdbool.h>

#include "worker/cuda/buffers/buffers.h"

struct rank {
    gradsum_context *job;
    int rank, size;
    const struct buffers_module *gpu;
    void *producer, *consumer; /* two streams */
    gradsum_options options;   /* GPU memory, from the producer */
};

PRINTF_LIKE(2) void expect(bool condition, const char *format, ...);

/* Ends the process in good order if the library reports an error. */
void must(const struct rank *self, gradsum_status status);

void *host_bytes(size_t bytes);
void *gpu_bytes(const struct rank *self, size_t bytes);

/* Only enqueues, where the GPU allows. */
void copy(const struct rank *self, void *to, const void *from, size_t bytes, void *stream);
void synchronize(const struct rank *self, void *stream);

uint64_t mix(uint64_t value);

/* The last machine's ranks are late: they leave this meeting only when all others have come to it.
 * It uses no GPU, and no collective. */
bool is_late(const struct rank *self);
gradsum_status meet_the_late(const struct rank *self);

void run_collectives(struct rank *self);
void run_some_collectives(struct rank *self);
void run_chains(struct rank *self);
void run_groups(struct rank *self);
void run_digest(struct rank *self);
void run_wire(struct rank *self);
void run_refusals(struct rank *self);
void run_wrong_memory(struct rank *self);
void run_new_thread(struct rank *self);
void run_shared(struct rank *self);
void run_beside_nccl(struct rank *self);
void run_death(struct rank *self);
void run_death_in_group(struct rank *self);
void run_early_abort(struct rank *self);
void run_late_mismatch(struct rank *self);
void run_ahead(struct rank *self);
void run_crossed(struct rank *self);
void run_opposed(struct rank *self);
void run_messages(struct rank *self);
