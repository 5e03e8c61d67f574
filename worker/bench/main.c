/* gradsum-bench: times and checks a sum across the ranks of a job. */
#include "common/base/cli.h"
#include "common/base/log.h"
#include "worker/bench/bench.h"
#include "worker/bench/pattern.h"

#ifdef HAVE_MPI
#define COMM_MPI (&comm_mpi)
#else
#define COMM_MPI NULL
#endif

static const char *const comm_names[] = {"gradsum", "mpi", "nccl", NULL};
static const struct comm_kind *const comm_kinds[] = {&comm_gradsum, COMM_MPI, &comm_nccl};

enum {
    DEVICE_UNSET = -1,
    DEVICE_CPU,
    DEVICE_CUDA,
};
static const char *const device_names[] = {"cpu", "cuda", NULL};

/* In the order of gradsum_dtype. */
static const char *const dtype_names[] = {"f32", "f16", "bf16", "f64", "i32", "i64", "u8", NULL};

static void check_request(const struct cli_command *command, const struct request *request)
{
    if (!request->kind)
        cli_refuse(command, "this build has no --comm %s", request->comm_name);
    if (request->named && !request->kind->push_pull)
        cli_refuse(command, "--comm %s has no --named", request->comm_name);
    if (request->kind != &comm_gradsum && request->on_gpu != (request->kind == &comm_nccl))
        cli_refuse(command, "--comm %s has no --device %s", request->comm_name,
                   device_names[request->on_gpu]);
    if (request->bytes % element_size(request->dtype) != 0)
        cli_refuse(command, "--bytes must be a multiple of %zu for %s",
                   element_size(request->dtype), request->dtype_name);
}

static struct request read_request(int argc, char **argv)
{
    struct request request = {.bytes = 64 * MIB, .iterations = 5, .warmups = 1};
    int comm = 0, device = DEVICE_UNSET, dtype = GRADSUM_F32;
    const struct cli_option options[] = {
        {"bytes", CLI_SIZE, &request.bytes, "SIZE",
         .help = "The tensor's size: bytes, or K, M or G (default 64M)"},
        {"named", CLI_FLAG, &request.named, .help = "Time push_pull instead of allreduce"},
        {"dtype", CLI_CHOICE, &dtype, .help = "The elements' type (default f32)",
         .choices = dtype_names},
        {"iters", CLI_INTEGER, &request.iterations, "N", "Timed iterations (default 5)", .min = 1,
         .max = 1e7},
        {"warmup", CLI_INTEGER, &request.warmups, "N", "Untimed iterations before them (default 1)",
         .max = 1e7},
        {"comm", CLI_CHOICE, &comm, .help = "The library to time; mpi runs under mpirun",
         .choices = comm_names},
        {"device", CLI_CHOICE, &device, .help = "Where the tensor is (default cpu; cuda for nccl)",
         .choices = device_names},
        {"json", CLI_FLAG, &request.json, .help = "Print the result as one line of JSON"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum-bench",
        .usage = "[OPTION...]",
        .summary = "Times a sum in place across all ranks, and checks every element of every\n"
                   "result. An iteration lasts from a barrier until the slowest rank has its sum.",
        .example = "gradsum run --workers 4 --servers 2 -- gradsum-bench --bytes 64M",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    request.kind = comm_kinds[comm];
    request.comm_name = comm_names[comm];
    request.on_gpu = device == DEVICE_UNSET ? request.kind == &comm_nccl : device == DEVICE_CUDA;
    request.dtype = (gradsum_dtype)dtype;
    request.dtype_name = dtype_names[dtype];
    check_request(&command, &request);
    return request;
}

static int fail(const struct error *error)
{
    log_error("%s", error->message);
    return 1;
}

int main(int argc, char **argv)
{
    struct request request = read_request(argc, argv);
    struct comm comm = {.kind = request.kind};
    struct result result;
    struct error error;
    if (comm.kind->open(&comm, &error) != STATUS_OK)
        return fail(&error);

    if (bench_measure(&request, &comm, &result, &error) != STATUS_OK) {
        struct error ignored;
        int status = fail(&error);
        comm.kind->close(&comm, error.message, &ignored);
        return status;
    }
    if (comm.rank == 0)
        bench_report(&request, &comm, &result);
    if (comm.kind->close(&comm, NULL, &error) != STATUS_OK)
        return fail(&error);
    return result.verified ? 0 : 1;
}
