#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "worker/apps/bench/bench.h"
#include "worker/apps/bench/pattern.h"

static bool is_reported(const char *entry)
{
    static const char *const prefixes[] = {"BYTEPS_", "DMLC_",         "GRADSUM_",
                                           "NCCL_",   "OMPI_MCA_coll", "OMPI_MCA_btl"};
    if (strstr(entry, "SECRET") || starts_with(entry, "GRADSUM_MACHINE_KEY"))
        return false;
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        if (starts_with(entry, prefixes[i]))
            return true;
    }
    return false;
}

/* The variables that shaped this run. */
static json_t *environment(void)
{
    json_t *variables = json_object();
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (equals && is_reported(*entry))
            json_object_setn_new(variables, *entry, (size_t)(equals - *entry),
                                 json_string(equals + 1));
    }
    return variables;
}

static double bytes_per_second(const struct result *result)
{
    return (double)result->bytes / result->median;
}

/* As nccl-tests has it: the rate at which a ring's links would have to run to be as fast. */
static double bus_bytes_per_second(const struct request *request, const struct comm *comm,
                                   const struct result *result)
{
    double others = (double)(comm->size - 1) / comm->size, crossings = 0;
    for (int i = 0; i < request->op_count; i++) {
        enum op_kind kind = request->ops[i];
        crossings += op_traits_of(kind).rooted ? 1 : kind == OP_ALLREDUCE ? 2 * others : others;
    }
    return bytes_per_second(result) * crossings;
}

static json_t *rates_as_json(const struct request *request, const struct comm *comm,
                             const struct result *result)
{
    return json_pack("{sf sf}", "algbw_bytes_per_s", bytes_per_second(result), "busbw_bytes_per_s",
                     bus_bytes_per_second(request, comm, result));
}

static json_int_t unix_milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (json_int_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void print_json(const struct request *request, const struct comm *comm,
                       const struct result *result)
{
    json_t *line = json_object();
    json_object_set_new(line, "format", json_integer(1));
    json_object_set_new(line, "median_s", json_real(result->median));
    json_object_set_new(line, "min_s", json_real(result->fastest));
    json_object_set_new(line, "max_s", json_real(result->slowest));
    json_object_set_new(line, "verified", json_boolean(result->verified));
    json_object_update_new(line, request->model ? model_as_json(request->model)
                                                : rates_as_json(request, comm, result));
    json_object_set_new(line, "comm", json_string(request->comm_name));
    json_object_set_new(line, "op", json_string(request->op_name));
    json_object_set_new(line, "device", json_string(request->on_gpu ? "cuda" : "cpu"));
    json_object_set_new(line, "named", json_boolean(request->named));
    if (!request->model)
        json_object_set_new(line, "tensors", json_integer(request->tensors));
    json_object_set_new(line, "dtype", json_string(request->dtype_name));
    json_object_set_new(line, "wire", json_string(request->wire_name));
    json_object_set_new(line, "bytes", json_integer((json_int_t)result->bytes));
    json_object_set_new(line, "iters", json_integer(result->iterations));
    json_object_set_new(line, "warmup", json_integer(request->warmups));
    json_object_set_new(line, "ranks", json_integer(comm->size));
    json_object_set_new(line, "local_size", json_integer(comm->local_size));
    json_object_set_new(line, "unix_ms", json_integer(unix_milliseconds()));
    json_object_set_new(line, "environment", environment());
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(line);
}

static const char *verdict(const struct result *result)
{
    return result->verified ? "verified" : "WRONG SUMS";
}

static void print_kind(const struct request *request, const struct comm *comm)
{
    fputs(request->dtype_name, stdout);
    if (request->tensors > 1)
        printf(" in %" PRId64 " tensors", request->tensors);
    if (request->wire != GRADSUM_WIRE_EXACT)
        printf(" sent as %s", request->wire_name);
    printf(" on %d %s%s", comm->size, request->on_gpu ? "GPU rank" : "rank",
           comm->size == 1 ? "" : "s");
}

static const char *operation(const struct request *request)
{
    return request->named ? "push_pull" : request->op_name;
}

static void print_line(const struct request *request, const struct comm *comm,
                       const struct result *result)
{
    const struct model *model = request->model;
    if (model)
        printf("%s step of %s by %s with %g ms of simulated compute, %d tensors, ",
               request->comm_name, model->name, schedule_names[model->by_priority],
               model->compute_seconds * 1e3, model->tensor_count);
    else
        printf("%s %s of ", request->comm_name, operation(request));
    printf("%" PRIu64 " bytes of ", result->bytes);
    print_kind(request, comm);
    printf(": median %.4g s (%.4g to %.4g in %" PRId64 " iterations), ", result->median,
           result->fastest, result->slowest, result->iterations);
    if (!model)
        printf("%.4g MB/s, ", bytes_per_second(result) / 1e6);
    puts(verdict(result));
}

void bench_report_heading(const struct request *request, const struct comm *comm)
{
    if (request->json || !request->sweeps)
        return;
    printf("# %s %s of ", request->comm_name, operation(request));
    print_kind(request, comm);
    if (!request->reports_each)
        printf(", median of %" PRId64 " iterations%s", request->iterations,
               request->min_seconds > 0 ? " or more" : "");
    printf("\n#%11s %12s %12s %11s %11s\n", "bytes", "elements", "time us", "algbw GB/s",
           "busbw GB/s");
}

static void print_row(const struct request *request, const struct comm *comm,
                      const struct result *result)
{
    printf("%12" PRIu64 " %12" PRIu64 " %12.1f %11.4f %11.4f  %s\n", result->bytes,
           result->bytes / element_size(request->dtype), result->median * 1e6,
           bytes_per_second(result) / 1e9, bus_bytes_per_second(request, comm, result) / 1e9,
           verdict(result));
}

void bench_report(const struct request *request, const struct comm *comm,
                  const struct result *result)
{
    if (request->json)
        print_json(request, comm, result);
    else if (request->sweeps)
        print_row(request, comm, result);
    else
        print_line(request, comm, result);
    fflush(stdout);
}
