/* One run of gradsum-bench: what was asked for, and what was measured. */
#pragma once

#include "worker/apps/bench/comm.h"
#include "worker/apps/bench/replay/models.h"

struct request {
    const char *comm_name, *op_name, *dtype_name, *wire_name;
    enum comm_kind kind;
    enum op_kind ops[OP_MOST_TOGETHER]; /* in flight together */
    int op_count;
    gradsum_dtype dtype;
    gradsum_wire wire;
    const struct model *model;     /* to replay, or NULL */
    uint64_t min_bytes, max_bytes; /* equal, unless it sweeps */
    int64_t factor;                /* from one size to the next */
    int64_t tensors;               /* into which a push_pull is divided */
    int64_t iterations, warmups;
    double min_seconds; /* to spend on each size, after its warm-up */
    bool sweeps, on_gpu, named, json, reports_each;
};

/* The same on every rank. An iteration takes as long as its slowest rank. */
struct result {
    uint64_t bytes; /* rounded down to whole blocks */
    int64_t iterations;
    double median, fastest, slowest; /* in seconds */
    bool verified;                   /* every element of every iteration, on every rank */
};

/* Measures each size, and reports it from rank 0. */
enum status bench_measure(const struct request *request, struct comm *comm, bool *verified,
                          struct error *error);

/* Each prints on stdout: what comes before the first result, and one result's line. */
void bench_report_heading(const struct request *request, const struct comm *comm);
void bench_report(const struct request *request, const struct comm *comm,
                  const struct result *result);
