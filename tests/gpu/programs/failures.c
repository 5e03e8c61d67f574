/* Scenarios in which the job fails while sums are on the GPU. No wrong one may be let through. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/gpu/programs/scenario.h"
#include "worker/lib/group.h"

enum {
    COUNT = 1000,
    LAST_ROUND = 3,
};

static gradsum_handle *start_round(const struct rank *self, void *buffer, int round)
{
    int32_t values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = i + round;
    copy(self, buffer, values, sizeof values, self->producer);
    gradsum_handle *handle;
    must(self, gradsum_allreduce(self->job, buffer, buffer, COUNT, GRADSUM_I32, GRADSUM_SUM,
                                 &self->options, &handle));
    return handle;
}

/* As a program that trusts its stream, and never asks the handle again. */
static void read_round(const struct rank *self, void *buffer, int round)
{
    int32_t values[COUNT];
    struct error error;
    if (self->gpu->copy(values, buffer, sizeof values, self->consumer, &error) != STATUS_OK ||
        self->gpu->synchronize(self->consumer, &error) != STATUS_OK) {
        fprintf(stderr, "the stream was stopped: %s\n", error.message);
        must(self, gradsum_check(self->job));
        expect(false, "the job has not failed");
    }
    for (int i = 0; i < COUNT; i++)
        expect(values[i] == (i + round) * self->size,
               "rank %d went on with a wrong sum in round %d", self->rank, round);
}

static void finish_round(const struct rank *self, gradsum_handle *handle, void *buffer, int round)
{
    must(self, gradsum_stream_wait(handle, self->consumer));
    gradsum_release(handle);
    read_round(self, buffer, round);
}

/* The last rank dies while a sum is on its way. */
void run_death(struct rank *self)
{
    void *buffer = gpu_bytes(self, COUNT * sizeof(int32_t));
    for (int round = 0;; round++) {
        gradsum_handle *handle = start_round(self, buffer, round);
        if (round == LAST_ROUND && self->rank == self->size - 1)
            raise(SIGKILL);
        finish_round(self, handle, buffer, round);
    }
}

/* For two ranks. The job's own communicator is idle by then, on the same stream. */
void run_death_in_group(struct rank *self)
{
    void *buffer = gpu_bytes(self, COUNT * sizeof(int32_t));
    finish_round(self, start_round(self, buffer, 0), buffer, 0);
    struct rank member = *self;
    must(self, gradsum_group_create(self->job, (int[]){0, 1}, 2, NULL, &member.job));
    run_death(&member);
}

/* For the doubles, with the last rank stuck in its second NCCL call. It hears of a failure well
 * before the others, and so aborts NCCL while they still expect a result. */
void run_early_abort(struct rank *self)
{
    void *buffer = gpu_bytes(self, COUNT * sizeof(int32_t));
    finish_round(self, start_round(self, buffer, 0), buffer, 0);
    gradsum_handle *handle = start_round(self, buffer, 1);
    if (self->rank == self->size - 1) {
        const struct error news = {STATUS_ABORTED, .message = "the news came early"};
        expect(gradsum_wait_for(handle, 0.5) == GRADSUM_PENDING, "NCCL was to be stuck");
        struct member *member = ((struct group *)self->job)->info.runtime->member;
        member->verdict = news;
        member_signal(member, &member->has_verdict);
        loop_post(member->mesh.loops[0], &member->task);
        usleep(500000);
    }
    finish_round(self, handle, buffer, 1);
}

/* The last machine starts another operation, and only once the others' streams wait. They are
 * freeing memory by then, which holds up every call to CUDA. */
void run_late_mismatch(struct rank *self)
{
    void *buffer = gpu_bytes(self, COUNT * sizeof(int32_t)), *spare = gpu_bytes(self, 1);
    finish_round(self, start_round(self, buffer, 0), buffer, 0);
    if (is_late(self)) {
        must(self, meet_the_late(self));
        must(self, gradsum_allreduce(self->job, buffer, buffer, COUNT, GRADSUM_I32, GRADSUM_MAX,
                                     &self->options, NULL));
        expect(false, "the mismatch went unnoticed");
    }
    gradsum_handle *handle = start_round(self, buffer, 1);
    must(self, gradsum_stream_wait(handle, self->consumer));
    gradsum_release(handle);
    meet_the_late(self); /* which the failure may overtake */
    self->gpu->free(spare);
    read_round(self, buffer, 1);
}
