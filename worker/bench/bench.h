/* One run of gradsum-bench: what was asked for, and what was measured. */
#pragma once

#include "worker/bench/comm.h"

struct request {
    const char *comm_name, *dtype_name;
    const struct comm_kind *kind;
    gradsum_dtype dtype;
    uint64_t bytes;
    int64_t iterations, warmups;
    bool on_gpu, named, json;
};

/* The same on every rank. An iteration takes as long as its slowest rank. */
struct result {
    double median, fastest, slowest; /* in seconds */
    bool verified;                   /* every element of every iteration, on every rank */
};

enum status bench_measure(const struct request *request, struct comm *comm, struct result *result,
                          struct error *error);

/* Prints one line on stdout. */
void bench_report(const struct request *request, const struct comm *comm,
                  const struct result *result);
