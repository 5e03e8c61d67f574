/* What a sum asks of the hosts' memory, cores and GPUs. Rates are in bytes a second. */
#pragma once

#include "common/control/shares.h"
#include "common/sum/feedback/feedback.h"

struct host_limits {
    double memory_rate; /* reads and writes together */
    uint32_t cores;
};

struct hardware {
    struct host_limits worker, server;
    double sum_rate;  /* at which one core reads a sum's inputs from memory */
    double copy_rate; /* between one GPU and the host, each way at once */
    uint32_t gpus;    /* of each worker; with 0, one process has the tensors in host memory */
    bool uses_rdma;
};

/* Those of a server with two sockets and PCIe 5. */
#define USUAL_MEMORY_GB_PER_S 300
#define USUAL_CORES 64
#define USUAL_SUM_GB_PER_S 20
#define USUAL_COPY_GB_PER_S 45
#define USUAL_GPUS 8

enum limit {
    LIMIT_LINKS,
    LIMIT_WORKER_MEMORY,
    LIMIT_WORKER_CORES,
    LIMIT_GPU_COPIES,
    LIMIT_SERVER_MEMORY,
    LIMIT_SERVER_CORES,
    LIMIT_COUNT,
};

/* How a sum travels. With `by_nccl`, the workers' shares go round a ring between their GPUs. */
struct path {
    enum dtype dtype;
    enum wire_format wire;
    bool by_nccl;
};

/* What the sum of `count` elements takes on the wire. */
static inline uint64_t path_bytes(struct path path, uint64_t count)
{
    return wire_bytes(path.wire, path.dtype, feedback_layout_of(path.wire, count).message_count);
}

/* For each byte of the tensor, on the busiest machine of each kind. */
struct demand {
    double seconds[LIMIT_COUNT];
    double worker_crossings, server_crossings; /* reads and writes of host memory */
    enum limit limit;                          /* the one that takes longest */
};

/* `weights` are the shares, as in shares.h. */
struct demand hardware_demand(const struct hardware *hardware, struct path path,
                              const struct cluster *cluster, const uint64_t *weights);

static inline double demand_seconds(const struct demand *demand)
{
    return demand->seconds[demand->limit];
}
