#include "deploy/cli/plan/hardware.h"

#include <math.h>

#include "common/base/util.h"
#include "scheduler/epoch/geometry.h"

struct transport_costs {
    double crossings;    /* of a byte that is sent or received: the NIC's, and the kernel's copy */
    double rate_of_core; /* each way at once */
};

/* The rates are a little under those of docs/reference/performance.md. */
static const struct transport_costs tcp = {3, 2e9}, rdma = {1, 110e9};

/* A server's threads, as it chooses them. */
static const double usual_server_threads = 4, rate_of_server_thread = 1e9;

/* The bytes of a tensor that a core takes through error feedback, over those that it sums. */
static const double feedback_part_of_sum_rate = 0.1;

/* What one machine does for each byte of the tensor. */
struct work {
    double crossings, core_seconds, copied;
    double caller_seconds; /* in each process's own thread */
};

struct job {
    const struct hardware *hardware;
    const struct transport_costs *transport;
    struct path path;
    double machines;
    double width; /* bytes on the wire for each of the tensor's */
};

/* A format that is rounded at random is bound by arithmetic. */
static double kernel_rate(const struct job *job, double part_of_sum_rate)
{
    return job->hardware->sum_rate *
           (wire_codec(job->path.wire)->is_random ? 0.25 : part_of_sum_rate);
}

/* Every machine's copy is read, the sum is written, and the NIC reads it for each of the `peers`
 * whose copy it has brought. Results are sent without a copy, even over TCP. */
static void add_summing(const struct job *job, double share, double peers, struct work *work)
{
    double bytes = share * job->width;
    work->crossings += bytes * (peers * (job->transport->crossings + 1) + job->machines + 1);
    work->core_seconds +=
        bytes * (peers / job->transport->rate_of_core + job->machines / kernel_rate(job, 1));
}

static void add_exchange(const struct job *job, double part, struct work *work)
{
    work->crossings += 2 * part * job->width * job->transport->crossings;
    work->core_seconds += part * job->width / job->transport->rate_of_core;
}

/* A GPU writes `part` to the host and reads it back. Without one, a core copies the result. */
static void add_staging(const struct job *job, double part, struct work *work)
{
    work->crossings += 2 * part;
    if (job->hardware->gpus > 0)
        work->copied += part;
    else
        work->core_seconds += 2 * part / job->hardware->sum_rate;
}

/* A GPU does this for its own tensors. */
static void add_coding(const struct job *job, double part, struct work *work)
{
    work->crossings += 2 * part * (1 + job->width);
    work->core_seconds += 2 * part / kernel_rate(job, 0.5);
}

/* Each process brings its whole tensor to the host, and codes it there in one thread. That reads or
 * writes it, its residual and the residual's copy about eight times. */
static void add_feedback(const struct job *job, struct work *work)
{
    double gpus = job->hardware->gpus;
    work->crossings += 8 * fmax(gpus, 1) + 2 * gpus;
    work->copied += gpus;
    work->caller_seconds += 1 / (feedback_part_of_sum_rate * job->hardware->sum_rate);
}

/* `ring` is the part of the tensor that NCCL sums, and `share` what this machine's cores do. */
static struct work work_of_worker(const struct job *job, double ring, double share)
{
    struct work work = {0};
    if (wire_has_feedback(job->path.wire))
        add_feedback(job, &work);
    else if (job->path.wire != WIRE_EXACT && job->hardware->gpus == 0)
        add_coding(job, 1 - ring, &work);
    else
        add_staging(job, (1 - ring) * job->width, &work);
    add_exchange(job, 1 - ring - share, &work);
    add_summing(job, share, job->machines - 1, &work);

    /* Over RDMA, NCCL's NIC reads and writes the GPU's memory. Its sockets need the host's. */
    if (!job->hardware->uses_rdma) {
        double load = ring * 2 * (job->machines - 1) / job->machines;
        add_staging(job, load * job->width, &work);
        add_exchange(job, load, &work);
    }
    return work;
}

/* A worker machine has a thread for each. */
static double count_lanes(const struct hardware *hardware, const struct cluster *cluster,
                          double bytes_per_second)
{
    uint32_t processes = (uint32_t)max_u64(hardware->gpus, 1);
    struct layout layout = {processes, cluster_size(cluster), hardware->worker.cores / processes};
    const Gs__Geometry wishes = GS__GEOMETRY__INIT;
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    geometry_choose(&layout, &wishes, &(struct measurement){.bytes_per_second = bytes_per_second},
                    &geometry);
    return (double)(processes * geometry.lanes_per_order);
}

static void raise_to(double *most, double value)
{
    *most = fmax(*most, value);
}

static void count_worker(const struct job *job, struct work work, double lanes,
                         struct demand *demand)
{
    const struct hardware *hardware = job->hardware;
    double *seconds = demand->seconds;
    demand->worker_crossings = work.crossings;
    seconds[LIMIT_WORKER_MEMORY] = work.crossings / hardware->worker.memory_rate;
    seconds[LIMIT_WORKER_CORES] =
        fmax(work.caller_seconds, work.core_seconds / fmin(lanes, hardware->worker.cores));
    seconds[LIMIT_GPU_COPIES] = work.copied / (fmax(hardware->gpus, 1) * hardware->copy_rate);
}

static void count_server(const struct job *job, double share, double rate, double lanes,
                         struct demand *demand)
{
    const struct host_limits *limits = &job->hardware->server;
    double threads = fmax(usual_server_threads, floor(rate / rate_of_server_thread));
    struct work work = {0};
    add_summing(job, share, job->machines, &work);
    raise_to(&demand->server_crossings, work.crossings);
    raise_to(&demand->seconds[LIMIT_SERVER_MEMORY], work.crossings / limits->memory_rate);
    raise_to(&demand->seconds[LIMIT_SERVER_CORES],
             work.core_seconds / fmin(fmin(lanes, threads), limits->cores));
}

struct demand hardware_demand(const struct hardware *hardware, struct path path,
                              const struct cluster *cluster, const uint64_t *weights)
{
    uint32_t n = cluster->machine_count;
    struct job job = {hardware, hardware->uses_rdma ? &rdma : &tcp, path, n,
                      .width =
                          (double)path_bytes(path, GIB) / (double)(GIB * dtype_size(path.dtype))};
    double total = 0, of_workers = 0, largest = 0;
    for (uint32_t i = 0; i < cluster_size(cluster); i++) {
        total += (double)weights[i];
        of_workers += i < n ? (double)weights[i] : 0;
        raise_to(&largest, i < n ? (double)weights[i] : 0);
    }

    double link_seconds = shares_time(cluster, weights);
    double lanes = count_lanes(hardware, cluster, 1 / link_seconds);
    struct demand demand = {.seconds[LIMIT_LINKS] = link_seconds * job.width};
    count_worker(&job,
                 path.by_nccl ? work_of_worker(&job, of_workers / total, 0)
                              : work_of_worker(&job, 0, largest / total),
                 lanes, &demand);
    for (uint32_t i = n; i < cluster_size(cluster); i++)
        count_server(&job, (double)weights[i] / total, (double)cluster->rates[i], lanes, &demand);
    for (enum limit limit = LIMIT_LINKS; limit < LIMIT_COUNT; limit++)
        demand.limit = demand.seconds[limit] > demand_seconds(&demand) ? limit : demand.limit;
    return demand;
}
