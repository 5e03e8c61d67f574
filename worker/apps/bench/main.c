/* gradsum-bench: times and checks a collective across the ranks of a job. */
#include <inttypes.h>

#include "common/base/cli.h"
#include "common/base/log.h"
#include "common/sum/feedback/feedback.h"
#include "worker/apps/bench/bench.h"
#include "worker/apps/bench/pattern.h"

#define SIZE_UNSET UINT64_MAX

enum {
    DEVICE_UNSET = -1,
    DEVICE_CPU,
    DEVICE_CUDA,
};
static const char *const device_names[] = {"cpu", "cuda", NULL};

/* In the order of gradsum_dtype. */
static const char *const dtype_names[] = {"f32", "f16", "bf16", "f64", "i32", "i64", "u8", NULL};

/* In the order of enum op_kind, and then the pair. */
static const char *const op_names[] = {
    "allreduce", "reduce",     "reduce-scatter",           "broadcast",
    "allgather", "all-to-all", "reduce-scatter+allgather", NULL};

static void choose_ops(struct request *request, int choice)
{
    bool is_pair = choice == OP_KIND_COUNT;
    request->op_name = op_names[choice];
    request->op_count = is_pair ? 2 : 1;
    request->ops[0] = is_pair ? OP_REDUCE_SCATTER : (enum op_kind)choice;
    request->ops[1] = OP_ALLGATHER;
}

static void check_request(const struct cli_command *command, const struct request *request)
{
    bool is_baseline = request->kind != COMM_GRADSUM;
    if (request->wire != GRADSUM_WIRE_EXACT && is_baseline)
        cli_refuse(command, "--comm %s has no --wire", request->comm_name);
    if (request->wire != GRADSUM_WIRE_EXACT && request->dtype != GRADSUM_F32)
        cli_refuse(command, "--wire %s needs --dtype f32", request->wire_name);
    for (int i = 0; i < request->op_count; i++) {
        if (request->wire != GRADSUM_WIRE_EXACT && !op_traits_of(request->ops[i]).sums)
            cli_refuse(command, "--op %s has no --wire, which is for sums", request->op_name);
    }
    if (wire_has_feedback((enum wire_format)request->wire) &&
        (request->ops[0] != OP_ALLREDUCE || request->on_gpu))
        cli_refuse(command, "--wire %s needs --op allreduce and --device cpu", request->wire_name);
    if (request->ops[0] != OP_ALLREDUCE && (request->named || request->model))
        cli_refuse(command, "--op %s has no --named or --model", request->op_name);
    if (request->tensors > 1 && (!request->named || request->model))
        cli_refuse(command, "--tensors needs --named, and no --model");
    if (request->named && is_baseline)
        cli_refuse(command, "--comm %s has no --named", request->comm_name);
    if (request->model && request->model->by_priority && is_baseline)
        cli_refuse(command, "--comm %s has no priorities; add --schedule fifo", request->comm_name);
    if (is_baseline && request->on_gpu != baseline_is_for_gpus(request->kind))
        cli_refuse(command, "--comm %s has no --device %s", request->comm_name,
                   device_names[request->on_gpu]);
}

static uint64_t given_or(uint64_t bytes, uint64_t otherwise)
{
    return bytes == SIZE_UNSET ? otherwise : bytes;
}

/* From --bytes, the ends of a sweep, or the model. */
static void settle_sizes(const struct cli_command *command, struct request *request, uint64_t bytes)
{
    size_t width = element_size(request->dtype);
    request->sweeps =
        request->min_bytes != SIZE_UNSET || request->max_bytes != SIZE_UNSET || request->factor;
    if ((bytes != SIZE_UNSET) + request->sweeps + (request->model != NULL) > 1)
        cli_refuse(command, "give only one of --bytes, --model and a sweep's options");
    bytes = given_or(bytes, request->model ? request->model->count * width : 64 * MIB);
    request->max_bytes = given_or(request->max_bytes, bytes);
    request->min_bytes =
        given_or(request->min_bytes, request->sweeps ? min_u64(KIB, request->max_bytes) : bytes);
    request->factor = request->factor ? request->factor : 2;

    if (request->min_bytes % width != 0)
        cli_refuse(command, "--%s must be a multiple of %zu for %s",
                   request->sweeps ? "min-bytes" : "bytes", width, request->dtype_name);
    if (request->sweeps && (request->min_bytes == 0 || request->min_bytes > request->max_bytes))
        cli_refuse(command, "--min-bytes must be above 0 and at most --max-bytes, %" PRIu64,
                   request->max_bytes);
}

static struct request read_request(int argc, char **argv, struct model *model)
{
    struct request request = {.min_bytes = SIZE_UNSET,
                              .max_bytes = SIZE_UNSET,
                              .tensors = 1,
                              .iterations = 5,
                              .warmups = 1};
    struct model_choice choice = MODEL_CHOICE_INIT;
    uint64_t bytes = SIZE_UNSET;
    int op = OP_ALLREDUCE, comm = 0, device = DEVICE_UNSET, dtype = GRADSUM_F32,
        wire = GRADSUM_WIRE_EXACT;
    const struct cli_option options[] = {
        {"op", CLI_CHOICE, &op, .help = "What to time (default allreduce)", .choices = op_names},
        {"bytes", CLI_SIZE, &bytes, "SIZE",
         .help = "The whole tensor's size: bytes, or K, M or G (default 64M)"},
        {"min-bytes", CLI_SIZE, &request.min_bytes, "SIZE",
         .help = "Sweep over sizes instead, from this one (default 1K)"},
        {"max-bytes", CLI_SIZE, &request.max_bytes, "SIZE",
         .help = "End the sweep here (default 64M)"},
        {"factor", CLI_INTEGER, &request.factor, "N",
         "From each size of the sweep to the next (default 2)", .min = 2, .max = 1 << 30},
        MODEL_OPTIONS(choice),
        {"named", CLI_FLAG, &request.named, .help = "Time push_pull instead of allreduce"},
        {"tensors", CLI_INTEGER, &request.tensors, "N",
         "With --named, divide the bytes among this many names (default 1)", .min = 1, .max = 1e6},
        {"dtype", CLI_CHOICE, &dtype, .help = "The elements' type (default f32)",
         .choices = dtype_names},
        {"wire", CLI_CHOICE, &wire, .help = "How f32 travels between machines (default exact)",
         .choices = wire_names()},
        {"iters", CLI_INTEGER, &request.iterations, "N", "Timed iterations (default 5)", .min = 1,
         .max = 1e7},
        {"min-time", CLI_NUMBER, &request.min_seconds, "S",
         "Add iterations until each size has taken S seconds (default 0)", .max = 1e6},
        {"warmup", CLI_INTEGER, &request.warmups, "N", "Untimed iterations before them (default 1)",
         .max = 1e7},
        {"comm", CLI_CHOICE, &comm, .help = "The library to time; mpi runs under mpirun",
         .choices = comm_names},
        {"device", CLI_CHOICE, &device, .help = "Where the tensor is (default cpu; cuda for nccl)",
         .choices = device_names},
        {"each", CLI_FLAG, &request.reports_each,
         .help = "Report each timed iteration as it ends, and no median"},
        {"json", CLI_FLAG, &request.json, .help = "Print each result as one line of JSON"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum-bench",
        .usage = "[OPTION...]",
        .summary =
            "Times a collective across all ranks, and checks every element of every result.\n"
            "An iteration lasts from a barrier until the slowest rank has its result.\n"
            "With --model it is a training step, whose computing is simulated by sleep.",
        .example = "gradsum run --workers 4 --servers 2 -- gradsum-bench --bytes 64M",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    choose_ops(&request, op);
    request.kind = (enum comm_kind)comm;
    request.comm_name = comm_names[comm];
    request.on_gpu =
        device == DEVICE_UNSET ? baseline_is_for_gpus(request.kind) : device == DEVICE_CUDA;
    request.dtype = (gradsum_dtype)dtype;
    request.dtype_name = dtype_names[dtype];
    request.wire = (gradsum_wire)wire;
    request.wire_name = wire_name(wire);
    request.model = model_build(&command, &choice, model) ? model : NULL;
    check_request(&command, &request);
    request.named |= request.model && request.kind == COMM_GRADSUM;
    settle_sizes(&command, &request, bytes);
    return request;
}

static int fail(const struct error *error)
{
    log_error("%s", error->message);
    return 1;
}

int main(int argc, char **argv)
{
    struct model model;
    struct request request = read_request(argc, argv, &model);
    struct comm comm = {request.kind, request.dtype, .names = (uint64_t)request.tensors};
    bool verified = false;
    struct error error;
    if (comm_join(&comm, &error) != STATUS_OK)
        return fail(&error);

    if (bench_measure(&request, &comm, &verified, &error) != STATUS_OK) {
        struct error ignored;
        int status = fail(&error);
        comm_leave(&comm, error.message, &ignored);
        return status;
    }
    if (comm_leave(&comm, NULL, &error) != STATUS_OK)
        return fail(&error);
    return verified ? 0 : 1;
}
