/* mpi.so. MPI's own error handler reports a failure and ends the job, so calls here succeed or do
 * not return. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/module.h"
#include "worker/apps/baselines/library.h"

static MPI_Datatype type;
static MPI_Op operation;
static void (*add_halves)(void *output, const void *a, const void *b, size_t count);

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

static enum status introduce(int *rank, int *size, void *card, int card_size, struct error *error)
{
    /* Open MPI's own choice takes up to twice as long as its ring, where links are the limit. */
    setenv("OMPI_MCA_coll_tuned_use_dynamic_rules", "1", 0);
    setenv("OMPI_MCA_coll_tuned_allreduce_algorithm", "4", 0);
    int threads = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threads);
    on_exit(leave, NULL);
    if (threads < MPI_THREAD_SERIALIZED)
        return FAIL(error, STATUS_UNSUPPORTED, "this MPI cannot be called from a second thread");
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, size);
    MPI_Bcast(card, card_size, MPI_BYTE, 0, MPI_COMM_WORLD);
    delay_aborts();
    return STATUS_OK;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the type. */
static void reduce_halves(void *input, void *sum, int *count, MPI_Datatype *unused)
{
    (void)unused;
    add_halves(sum, sum, input, (size_t)*count);
}

/* Under a launcher that MPI does not know, each process would sum with itself alone. */
static enum status connect_ranks(const struct ring_members *members, struct error *error)
{
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != members->size)
        return FAIL(error, STATUS_ARGUMENT,
                    "the job has %d processes, but Open MPI counts %d; start --comm mpi with Open "
                    "MPI's own mpirun",
                    members->size, size);
    add_halves = members->add_halves;
    type = add_halves ? MPI_UINT16_T : MPI_FLOAT;
    operation = MPI_SUM;
    if (add_halves)
        MPI_Op_create(reduce_halves, true, &operation);
    return STATUS_OK;
}

static enum status allreduce(void *elements, size_t count, struct error *error)
{
    (void)error;
    MPI_Allreduce(MPI_IN_PLACE, elements, (int)count, type, operation, MPI_COMM_WORLD);
    return STATUS_OK;
}

static const struct ring_library library = {
    .introduce = introduce,
    .connect = connect_ranks,
    .allreduce = allreduce,
};

MODULE_EXPORT(library);
