/* The baseline. MPI's own error handler reports a failure and ends the job, so calls here succeed
 * or do not return. */
#include <mpi.h>

#include "worker/apps/bench/comm.h"
#include "worker/apps/bench/pattern.h"

static enum status join(struct comm *comm, struct error *error)
{
    (void)error;
    MPI_Comm machine = NULL;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &comm->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &comm->size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_size(machine, &comm->local_size);
    MPI_Comm_free(&machine);
    return STATUS_OK;
}

static MPI_Datatype type_of(gradsum_dtype dtype)
{
    const MPI_Datatype types[] = {
        [GRADSUM_F32] = MPI_FLOAT,   [GRADSUM_F16] = MPI_DATATYPE_NULL,
        [GRADSUM_F64] = MPI_DOUBLE,  [GRADSUM_BF16] = MPI_DATATYPE_NULL,
        [GRADSUM_I32] = MPI_INT32_T, [GRADSUM_I64] = MPI_INT64_T,
        [GRADSUM_U8] = MPI_UINT8_T,
    };
    return types[dtype];
}

static enum status allreduce(struct comm *comm, const struct tensor *tensor, struct error *error)
{
    (void)comm;
    const uint64_t most = 1 << 30; /* MPI counts in int */
    MPI_Datatype type = type_of(tensor->dtype);
    if (type == MPI_DATATYPE_NULL)
        return FAIL(error, STATUS_UNSUPPORTED, "MPI has no 16-bit floating-point type");
    for (uint64_t at = 0; at < tensor->count; at += most)
        MPI_Allreduce(MPI_IN_PLACE, (char *)tensor->data + at * element_size(tensor->dtype),
                      (int)min_u64(tensor->count - at, most), type, MPI_SUM, MPI_COMM_WORLD);
    return STATUS_OK;
}

static enum status greatest(struct comm *comm, double *value, struct error *error)
{
    (void)comm, (void)error;
    MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return STATUS_OK;
}

static enum status leave(struct comm *comm, const char *cause, struct error *error)
{
    (void)comm, (void)error;
    if (cause)
        MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Finalize();
    return STATUS_OK;
}

const struct comm_kind comm_mpi = {
    .open = join,
    .allreduce = allreduce,
    .greatest = greatest,
    .close = leave,
};
