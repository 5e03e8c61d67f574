#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/module.h"
#include "tests/gpu/programs/scenario.h"

void expect(bool condition, const char *format, ...)
{
    if (condition)
        return;
    char text[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "check failed: %s\n", text);
    _Exit(3);
}

void must(const struct rank *self, gradsum_status status)
{
    if (status == GRADSUM_OK)
        return;
    fprintf(stderr, "%s: %s\n", gradsum_status_name(status), gradsum_last_error());
    if (self->job) {
        gradsum_abort(self->job, gradsum_last_error());
        gradsum_finalize(self->job);
    }
    exit(1);
}

void *host_bytes(size_t bytes)
{
    void *memory = calloc(bytes + 1, 1);
    expect(memory, "out of memory");
    return memory;
}

void *gpu_bytes(const struct rank *self, size_t bytes)
{
    struct error error;
    void *memory = NULL;
    expect(self->gpu->allocate(bytes, &memory, &error) == STATUS_OK, "%s", error.message);
    return memory;
}

void copy(const struct rank *self, void *to, const void *from, size_t bytes, void *stream)
{
    struct error error;
    expect(self->gpu->copy(to, from, bytes, stream, &error) == STATUS_OK, "%s", error.message);
}

void synchronize(const struct rank *self, void *stream)
{
    struct error error;
    expect(self->gpu->synchronize(stream, &error) == STATUS_OK, "%s", error.message);
}

uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15 + 1;
    value = (value ^ value >> 29) * 0xbf58476d1ce4e5b9;
    return value ^ value >> 32;
}

bool is_late(const struct rank *self)
{
    return self->rank >= self->size - gradsum_local_size(self->job);
}

gradsum_status meet_the_late(const struct rank *self)
{
    int first_late = self->size - gradsum_local_size(self->job);
    gradsum_status status = GRADSUM_OK;
    for (int peer = 0; peer < self->size && status == GRADSUM_OK; peer++) {
        if (is_late(self) && peer < first_late)
            status = gradsum_recv(self->job, NULL, 0, GRADSUM_U8, peer, -1, NULL, NULL, NULL);
        else if (!is_late(self) && peer >= first_late)
            status = gradsum_send(self->job, NULL, 0, GRADSUM_U8, peer, -1, NULL, NULL);
    }
    return status;
}

/* Passes host memory as the GPU's, with no GPU opened before. */
static void run_first_use(struct rank *self)
{
    float value = 1;
    must(self, gradsum_allreduce(self->job, &value, &value, 1, GRADSUM_F32, GRADSUM_SUM,
                                 &self->options, NULL));
}

static const struct scenario {
    const char *name;
    void (*run)(struct rank *self);
} scenarios[] = {
    {"collectives", run_collectives},
    {"some-collectives", run_some_collectives},
    {"chains", run_chains},
    {"groups", run_groups},
    {"digest", run_digest},
    {"refusals", run_refusals},
    {"death", run_death},
    {"death-in-group", run_death_in_group},
    {"first-use", run_first_use},
    {"wire", run_wire},
    {"wrong-memory", run_wrong_memory},
    {"new-thread", run_new_thread},
    {"shared", run_shared},
    {"beside-nccl", run_beside_nccl},
    {"early-abort", run_early_abort},
    {"late-mismatch", run_late_mismatch},
    {"ahead", run_ahead},
    {"crossed", run_crossed},
    {"opposed", run_opposed},
    {"messages", run_messages},
};

static void open_gpu(struct rank *self)
{
    struct error error;
    const void *table = NULL;
    expect(module_load("buffers", sizeof *self->gpu, &table, &error) == STATUS_OK, "%s",
           error.message);
    self->gpu = table;
    int local_rank = gradsum_local_rank(self->job);
    expect(self->gpu->open(local_rank, &self->producer, &error) == STATUS_OK &&
               self->gpu->open(local_rank, &self->consumer, &error) == STATUS_OK,
           "%s", error.message);
    self->options.stream = self->producer;
}

int main(int argc, char **argv)
{
    const struct scenario *scenario = NULL;
    for (size_t i = 0; i < COUNT_OF(scenarios) && argc == 2; i++)
        if (strcmp(argv[1], scenarios[i].name) == 0)
            scenario = &scenarios[i];
    if (!scenario)
        return 2;

    struct rank self = {.options = GRADSUM_OPTIONS_INIT};
    self.options.memory = GRADSUM_MEMORY_CUDA;
    must(&self, gradsum_init(NULL, &self.job));
    self.rank = gradsum_rank(self.job);
    self.size = gradsum_size(self.job);
    if (scenario->run != run_first_use)
        open_gpu(&self);
    scenario->run(&self);
    must(&(struct rank){0}, gradsum_finalize(self.job));
    return 0;
}
