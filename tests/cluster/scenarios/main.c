#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "scenario.h"

static gradsum_context *job;

void check_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
    _Exit(3);
}

void must(gradsum_status status)
{
    if (status == GRADSUM_OK)
        return;
    fprintf(stderr, "%s: %s\n", gradsum_status_name(status), gradsum_last_error());
    if (job)
        CHECK(gradsum_finalize(job) == status);
    _Exit(1);
}

void finish(gradsum_handle *handle)
{
    must(gradsum_wait(handle));
    gradsum_release(handle);
}

void announce(const struct rank *self)
{
    printf("rank %d is running as %d\n", self->rank, (int)getpid());
}

void *allocate(size_t bytes)
{
    void *memory = calloc(bytes + 1, 1);
    CHECK(memory);
    return memory;
}

uint64_t mix(uint64_t value)
{
    for (int round = 0; round < 2; round++)
        value = (value ^ value >> 31 ^ 0x5bd1e995) * 0x9e3779b97f4a7c15;
    return value >> 16;
}

size_t size_of(gradsum_dtype dtype)
{
    return (const size_t[]){4, 2, 2, 8, 4, 8, 1}[dtype];
}

union element {
    float f32;
    double f64;
    int32_t i32;
    int64_t i64;
    uint32_t u32;
    uint16_t u16;
    uint8_t u8;
};

void put(void *array, gradsum_dtype dtype, uint64_t index, double value)
{
    union element element = {.f32 = (float)value};
    if (dtype == GRADSUM_F16) {
        /* Scaling lines the two exponent ranges up, subnormals included. */
        element.f32 *= 0x1p-112F;
        element.u16 = (uint16_t)((element.u32 >> 16 & 0x8000) | (element.u32 >> 13 & 0x7fff));
    } else if (dtype == GRADSUM_BF16) {
        element.u16 = (uint16_t)(element.u32 >> 16);
    } else if (dtype == GRADSUM_F64) {
        element.f64 = value;
    } else if (dtype != GRADSUM_F32) {
        element.i64 = (int64_t)value;
    }
    memcpy((char *)array + index * size_of(dtype), &element, size_of(dtype));
}

double get(const void *array, gradsum_dtype dtype, uint64_t index)
{
    union element element = {.i64 = 0};
    memcpy(&element, (const char *)array + index * size_of(dtype), size_of(dtype));
    switch (dtype) {
    case GRADSUM_F16:
        element.u32 = (element.u32 & 0x8000) << 16 | (element.u32 & 0x7fff) << 13;
        return element.f32 * 0x1p112;
    case GRADSUM_BF16:
        element.u32 <<= 16;
        return element.f32;
    case GRADSUM_F32:
        return element.f32;
    case GRADSUM_F64:
        return element.f64;
    case GRADSUM_I32:
        return element.i32;
    default:
        return (double)element.i64;
    }
}

/* Checks both orders and every format again and again, until the file named by the word exists. */
void run_until(const struct rank *self)
{
    struct rank sized = *self;
    sized.word = "50021";
    use_every_server(self);
    uint64_t digest = digest_wire_formats(self);
    run_collectives(&sized); /* so that every connection has been made */
    announce(self);
    for (int32_t round = 0, stop = 0; !stop; round++) {
        (round % 2 ? run_collectives : run_named)(&sized);
        CHECK(digest_wire_formats(self) == digest);
        stop = access(self->word, F_OK) == 0;
        must(gradsum_allreduce(self->job, &stop, &stop, 1, GRADSUM_I32, GRADSUM_MAX, NULL, NULL));
    }
}

void use_every_server(const struct rank *self)
{
    const uint64_t count = 2 << 20;
    float *zeros = memset(allocate(count * sizeof *zeros), 0, count * sizeof *zeros);
    must(gradsum_allreduce(self->job, zeros, zeros, count, GRADSUM_F32, GRADSUM_SUM, NULL, NULL));
    free(zeros);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(const struct rank *self);
    } scenarios[] = {
        {"collectives", run_collectives},
        {"numerics", run_numerics},
        {"chain", run_chain},
        {"rank-order", run_rank_order},
        {"named", run_named},
        {"wire", run_wire},
        {"use-counts", run_use_counts},
        {"wire-means", run_wire_means},
        {"wire-disagree", run_wire_disagree},
        {"overtake", run_overtake},
        {"refusals", run_refusals},
        {"forks", run_forks},
        {"memory", run_memory},
        {"wrong-buffers", run_wrong_buffers},
        {"late", run_late},
        {"abort-halfway", run_abort_halfway},
        {"disagree", run_disagree},
        {"shapes", run_shapes},
        {"orphans", run_orphans},
        {"straggler", run_straggler},
        {"linger", run_linger},
        {"idle", run_idle},
        {"hang-up", run_hang_up},
        {"until-told", run_until_told},
        {"endless", run_endless},
        {"until", run_until},
        {"paced", run_paced},
        {"groups", run_groups},
        {"all-but-one", run_all_but_one},
        {"groups-until", run_groups_until},
        {"group-costs", run_group_costs},
        {"group-mishap", run_group_mishap},
        {"messages", run_messages},
        {"message-mishap", run_message_mishap},
    };
    CHECK(argc >= 2);
    size_t chosen = 0;
    while (strcmp(scenarios[chosen].name, argv[1]) != 0)
        CHECK(++chosen < sizeof scenarios / sizeof *scenarios);

    setvbuf(stdout, NULL, _IOLBF, 0);
    must(gradsum_init(NULL, &job));
    struct rank self = {job, gradsum_rank(job), gradsum_size(job), argc > 2 ? argv[2] : ""};
    int local_rank = gradsum_local_rank(job);
    int local_size = gradsum_local_size(job);
    scenarios[chosen].run(&self);
    job = NULL;
    must(gradsum_finalize(self.job));
    printf("rank %d of %d, local rank %d of %d: ok\n", self.rank, self.size, local_rank,
           local_size);
    return 0;
}
