#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "worker/bench/bench.h"

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_reported(const char *entry)
{
    static const char *const prefixes[] = {"BYTEPS_", "DMLC_",         "GRADSUM_",
                                           "NCCL_",   "OMPI_MCA_coll", "OMPI_MCA_btl"};
    if (starts_with(entry, "GRADSUM_SECRET") || starts_with(entry, "GRADSUM_MACHINE_KEY"))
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

static void print_json(const struct request *request, const struct comm *comm,
                       const struct result *result)
{
    json_t *line = json_object();
    json_object_set_new(line, "format", json_integer(1));
    json_object_set_new(line, "median_s", json_real(result->median));
    json_object_set_new(line, "min_s", json_real(result->fastest));
    json_object_set_new(line, "max_s", json_real(result->slowest));
    json_object_set_new(line, "verified", json_boolean(result->verified));
    json_object_set_new(line, "comm", json_string(request->comm_name));
    json_object_set_new(line, "device", json_string(request->on_gpu ? "cuda" : "cpu"));
    json_object_set_new(line, "named", json_boolean(request->named));
    json_object_set_new(line, "dtype", json_string(request->dtype_name));
    json_object_set_new(line, "bytes", json_integer((json_int_t)request->bytes));
    json_object_set_new(line, "iters", json_integer(request->iterations));
    json_object_set_new(line, "warmup", json_integer(request->warmups));
    json_object_set_new(line, "ranks", json_integer(comm->size));
    json_object_set_new(line, "local_size", json_integer(comm->local_size));
    json_object_set_new(line, "environment", environment());
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(line);
}

static void print_text(const struct request *request, const struct comm *comm,
                       const struct result *result)
{
    printf("%s %s of %" PRIu64 " bytes of %s on %d %s%s: median %.4g s (%.4g to %.4g in %" PRId64
           " iterations), %.4g MB/s, %s\n",
           request->comm_name, request->named ? "push_pull" : "allreduce", request->bytes,
           request->dtype_name, comm->size, request->on_gpu ? "GPU rank" : "rank",
           comm->size == 1 ? "" : "s", result->median, result->fastest, result->slowest,
           request->iterations, (double)request->bytes / result->median / 1e6,
           result->verified ? "verified" : "WRONG SUMS");
}

void bench_report(const struct request *request, const struct comm *comm,
                  const struct result *result)
{
    if (request->json)
        print_json(request, comm, result);
    else
        print_text(request, comm, result);
    fflush(stdout);
}
