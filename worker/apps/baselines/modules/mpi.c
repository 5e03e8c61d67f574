/* mpi.so. MPI's own error handler reports a failure and ends the job, so calls here succeed or do
 * not return. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/module.h"
#include "worker/apps/baselines/module.h"

static MPI_Datatype type;
static MPI_Op operation;
static int *block_counts[OP_MOST_TOGETHER]; /* one for each rank */
static struct module_setup own;             /* a copy, since a thread may be left inside MPI */

/* After a failure the others would not join MPI_Finalize(), and a thread may be stuck in MPI. */
static void leave(int status, void *unused)
{
    (void)unused;
    if (status == 0) {
        MPI_Finalize();
        return;
    }
    fflush(NULL);
    _exit(status);
}

/* Open MPI ends a process whose mpirun has gone, which may be in the middle of a save. Given as an
 * MCA parameter, this delay would also hold up a failure to start. */
static void delay_aborts(void)
{
    int *seconds = dlsym(RTLD_DEFAULT, "opal_abort_delay");
    if (seconds && *seconds == 0)
        *seconds = 60;
}

static enum status gather(void *owner, const void *bytes, void *all, size_t size,
                          struct error *error)
{
    (void)owner, (void)error;
    MPI_Allgather(bytes, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE, MPI_COMM_WORLD);
    return STATUS_OK;
}

/* Any level of threading above the lowest makes Open MPI take locks. */
static enum status launch(bool trains, struct ranks *ranks, struct error *error)
{
    int needed = trains ? MPI_THREAD_SERIALIZED : MPI_THREAD_SINGLE, provided = 0;
    MPI_Init_thread(NULL, NULL, needed, &provided);
    on_exit(leave, NULL);
    if (provided < needed)
        return FAIL(error, STATUS_UNSUPPORTED, "this MPI cannot be called from a second thread");
    *ranks = (struct ranks){.gather = gather};
    MPI_Comm machine = NULL;
    MPI_Comm_rank(MPI_COMM_WORLD, &ranks->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks->size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_size(machine, &ranks->local_size);
    MPI_Comm_free(&machine);
    if (trains)
        delay_aborts();
    return STATUS_OK;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the type. */
static void reduce_halves(void *input, void *sum, int *count, MPI_Datatype *unused)
{
    (void)unused;
    own.add(own.wire_dtype, sum, sum, input, (size_t)*count);
}

/* Under a launcher that MPI does not know, each process would sum with itself alone. */
static enum status connect_ranks(const struct module_setup *setup, struct error *error)
{
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != setup->ranks.size)
        return FAIL(error, STATUS_ARGUMENT,
                    "the job has %d processes, but Open MPI counts %d; start --comm mpi with Open "
                    "MPI's own mpirun",
                    setup->ranks.size, size);
    const MPI_Datatype types[] = {
        [DTYPE_F32] = MPI_FLOAT,  [DTYPE_F16] = MPI_UINT16_T, [DTYPE_BF16] = MPI_UINT16_T,
        [DTYPE_F64] = MPI_DOUBLE, [DTYPE_I32] = MPI_INT32_T,  [DTYPE_I64] = MPI_INT64_T,
        [DTYPE_U8] = MPI_UINT8_T,
    };
    own = *setup;
    type = types[setup->wire_dtype];
    operation = MPI_SUM;
    if (type == MPI_UINT16_T) /* MPI has no 16-bit floating-point type */
        MPI_Op_create(reduce_halves, true, &operation);
    for (int i = 0; i < OP_MOST_TOGETHER; i++) {
        block_counts[i] = calloc((size_t)size, sizeof *block_counts[i]);
        if (!block_counts[i])
            return FAIL_MEMORY(error, "a count for each rank");
    }
    return STATUS_OK;
}

/* MPI_<now>(...), or with a request its nonblocking form, MPI_<later>(..., request). */
#define ISSUE(request, now, later, ...)                            \
    ((request) ? MPI_##later(__VA_ARGS__, MPI_COMM_WORLD, request) \
               : MPI_##now(__VA_ARGS__, MPI_COMM_WORLD))

static int issue(const struct op_call *call, int *counts, MPI_Request *request)
{
    void *in = call->input, *out = call->output;
    int count = (int)call->count;
    switch (call->kind) {
    case OP_ALLREDUCE:
        return ISSUE(request, Allreduce, Iallreduce, MPI_IN_PLACE, out, count, type, operation);
    case OP_REDUCE:
        return ISSUE(request, Reduce, Ireduce, in, out, count, type, operation, OP_ROOT);
    case OP_REDUCE_SCATTER: /* Open MPI has a ring for this, but not for the _block form */
        for (int rank = 0; rank < own.ranks.size; rank++)
            counts[rank] = count;
        return ISSUE(request, Reduce_scatter, Ireduce_scatter, in, out, counts, type, operation);
    case OP_BROADCAST:
        return ISSUE(request, Bcast, Ibcast, out, count, type, OP_ROOT);
    case OP_ALLGATHER:
        return ISSUE(request, Allgather, Iallgather, in, count, type, out, count, type);
    default:
        return ISSUE(request, Alltoall, Ialltoall, in, count, type, out, count, type);
    }
}

static enum status call_one(const struct op_call *call, void *stream, struct error *error)
{
    (void)stream, (void)error;
    issue(call, block_counts[0], NULL);
    return STATUS_OK;
}

static enum status call_together(const struct op_call *calls, int count, struct error *error)
{
    (void)error;
    MPI_Request requests[OP_MOST_TOGETHER];
    for (int i = 0; i < count; i++)
        issue(&calls[i], block_counts[i], &requests[i]);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    return STATUS_OK;
}

static const struct baseline_module library = {
    .launch = launch,
    .open = connect_ranks,
    .call = call_one,
    .call_together = call_together,
};

MODULE_EXPORT(library);
