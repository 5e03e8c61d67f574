/* One run of gradsum-bench: what was asked for, and what was measured. */
#pragma once

#include "worker/apps/bench/comm.h"
#include "worker/apps/bench/replay/models.h"

struct request {
    const char *comm_name, *dtype_name, *wire_name;
    enum comm_kind kind;
    gradsum_dtype dtype;
    gradsum_wire wire;
    const struct model *model;     /* to replay, or NULL */
    uint64_t min_bytes, max_bytes; /* equal, unless it sweeps */
    int64_t factor;                /* from one size to the next */
    int64_t tensors;               /* into which a push_pull is divided */
    int64_t iterations, warmups;
    bool sweeps, on_gpu, named, json;
};

/* The same on every rank. An iteration takes as long as its slowest rank. */
struct result {
    uint64_t bytes;
    double median, fastest, slowest; /* in seconds */
    bool verified;                   /* every element of every iteration, on every rank */
};

/* Measures each size, and reports it from rank 0. */
enum status bench_measure(const struct request *request, struct comm *comm, bool *verified,
                          struct error *error);

/* Prints one line on stdout, and before a sweep's first the heading. */
void bench_report(const struct request *request, const struct comm *comm,
                  const struct result *result);
