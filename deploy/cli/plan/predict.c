#include "deploy/cli/plan/predict.h"

#include <math.h>

#include "scheduler/epoch/geometry.h"

/* A way of summing, as a queue that serves one layer's gradients at a time. */
struct pipe {
    double bytes_per_second; /* of the tensor */
    double latency;          /* from an element's turn until its sum is back */
    double
        lookahead; /* how long before its turn an element is committed, and cannot be overtaken */
    uint64_t least_bucket; /* elements that wait for each other */
    bool by_priority;
};

/* The layers' gradients during one step. A bucket's are laid to its layer nearest the input. */
struct traffic {
    double made[MAX_LAYERS];
    double unsent[MAX_LAYERS]; /* in seconds of the pipe */
    double summed[MAX_LAYERS];
};

static double sending_time(const struct scenario *scenario, const struct pipe *pipe, uint64_t count)
{
    return (double)(count * dtype_size(scenario->path.dtype)) / pipe->bytes_per_second;
}

/* Of the layers from `newest` on, the one to send next; or -1 if all have been sent. */
static int next_layer(const struct traffic *traffic, int newest, int count, bool by_priority)
{
    for (int i = newest; i < count; i++) {
        int layer = by_priority ? i : count - 1 - (i - newest);
        if (traffic->unsent[layer] > 0)
            return layer;
    }
    return -1;
}

/* Each time a layer is made, the pipe commits what it can until the next one is. */
static void send_layers(struct traffic *traffic, int count, const struct pipe *pipe)
{
    double busy_until = 0;
    for (int newest = count - 1; newest >= 0; newest--) {
        double horizon = newest > 0 ? traffic->made[newest - 1] + pipe->lookahead : INFINITY;
        busy_until = fmax(busy_until, traffic->made[newest]);
        for (int layer; busy_until < horizon &&
                        (layer = next_layer(traffic, newest, count, pipe->by_priority)) >= 0;) {
            double sent = fmin(traffic->unsent[layer], horizon - busy_until);
            traffic->unsent[layer] -= sent;
            busy_until = traffic->unsent[layer] > 0 ? horizon : busy_until + sent;
            traffic->summed[layer] = busy_until + pipe->latency;
        }
    }
}

/* As the bench replays it: a backward pass, and a forward pass that waits for each layer's sum. */
static double step_time(const struct scenario *scenario, const struct pipe *pipe)
{
    const struct model *model = scenario->model;
    if (!model)
        return sending_time(scenario, pipe, scenario->count) + pipe->latency;

    struct traffic traffic = {0};
    double now = 0;
    uint64_t bucket = 0;
    for (int i = model->layer_count - 1; i >= 0; i--) {
        now += model->layers[i].backward;
        traffic.made[i] = now;
        bucket += layer_elements(&model->layers[i]);
        if (i > 0 && bucket < pipe->least_bucket)
            continue;
        traffic.unsent[i] = sending_time(scenario, pipe, bucket);
        bucket = 0;
    }
    send_layers(&traffic, model->layer_count, pipe);
    for (int i = 0; i < model->layer_count; i++)
        now = fmax(now, traffic.summed[i]) + model->layers[i].forward;
    return now;
}

/* As in the trainer: fragments of the model take turns, and each has until the next turn to arrive.
 * Every step also waits for the sum of its loss. */
static double local_step_time(const struct scenario *scenario, const struct pipe *pipe)
{
    const double most_fragments = 8, steps = (double)scenario->sync_every;
    double round =
        sending_time(scenario, pipe, scenario->count) + fmin(steps, most_fragments) * pipe->latency;
    return fmax(scenario->model->compute_seconds + scenario->round_trip, round / steps);
}

/* A step is computed, waits for the round under way, and travels in the next. A rank may have as
 * many steps in that course as the staleness. */
static double asynchronous_step_time(const struct scenario *scenario, const struct pipe *pipe)
{
    double compute = scenario->model->compute_seconds;
    double round = sending_time(scenario, pipe, scenario->count) + pipe->latency;
    return fmax(compute, (compute + 2 * round) / (double)scenario->max_staleness);
}

double predict_bound(const struct scenario *scenario, const struct cluster *cluster)
{
    return (double)path_bytes(scenario->path, scenario->count) * shares_bound(cluster);
}

/* A ring loads every worker's link alike. */
static void even_out_workers(const struct cluster *cluster, uint64_t *weights)
{
    uint64_t total = 0;
    for (uint32_t i = 0; i < cluster->machine_count; i++)
        total += weights[i];
    for (uint32_t i = 0; i < cluster->machine_count; i++)
        weights[i] = divide_up(total, cluster->machine_count);
}

void predict_weights(const struct scenario *scenario, const struct cluster *cluster,
                     uint64_t *weights)
{
    uint64_t rates[MOST_LINKS];
    shares_discount(cluster, rates);
    shares_weigh(&(struct cluster){cluster->machine_count, cluster->server_count, rates}, weights);
    if (scenario->path.by_nccl)
        even_out_workers(cluster, weights);
}

struct demand predict_demand(const struct scenario *scenario, const struct cluster *cluster)
{
    uint64_t weights[MOST_LINKS];
    predict_weights(scenario, cluster, weights);
    return hardware_demand(&scenario->hardware, scenario->path, cluster, weights);
}

static double ring_latency(const struct scenario *scenario, const struct cluster *cluster)
{
    return (cluster->machine_count - 1) * scenario->round_trip;
}

double predict_gradsum(const struct scenario *scenario, const struct cluster *cluster)
{
    uint64_t weights[MOST_LINKS];
    predict_weights(scenario, cluster, weights);
    struct demand demand = hardware_demand(&scenario->hardware, scenario->path, cluster, weights);
    struct layout layout = {.local_size = 1, .reducer_count = shares_count(cluster, weights)};

    const Gs__Geometry wishes = GS__GEOMETRY__INIT;
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    struct measurement links = {1 / shares_time(cluster, weights), scenario->round_trip};
    geometry_choose(&layout, &wishes, &links, &geometry);

    struct pipe pipe = {
        .bytes_per_second = 1 / demand_seconds(&demand),
        .by_priority = scenario->model && scenario->model->by_priority,
    };
    /* Results start to return once every reducer has a chunk. Named tensors wait for a vote. */
    double first_chunks = (double)(geometry.chunk_bytes * layout.reducer_count);
    pipe.latency = fmin(first_chunks / links.bytes_per_second, predict_bound(scenario, cluster)) +
                   scenario->round_trip;
    if (scenario->path.by_nccl)
        pipe.latency =
            fmax(ring_latency(scenario, cluster), cluster->server_count ? pipe.latency : 0);
    pipe.latency += scenario->model ? scenario->round_trip : 0;
    pipe.lookahead = (double)(geometry.credit * geometry.partition_bytes) / pipe.bytes_per_second;
    if (!scenario->model || !scenario_steps_alone(scenario))
        return step_time(scenario, &pipe);
    return (scenario->sync_every ? local_step_time : asynchronous_step_time)(scenario, &pipe);
}

double predict_ring(const struct scenario *scenario, const struct cluster *cluster,
                    enum wire_format wire)
{
    struct scenario ring = *scenario;
    ring.path = (struct path){scenario->path.dtype, wire, .by_nccl = true};
    struct demand demand =
        predict_demand(&ring, &(struct cluster){cluster->machine_count, 0, cluster->rates});
    struct pipe pipe = {.bytes_per_second = 1 / demand_seconds(&demand),
                        .latency = ring_latency(scenario, cluster)};
    if (scenario->model)
        pipe.least_bucket = model_least_bucket(scenario->model, dtype_size(scenario->path.dtype));
    return step_time(scenario, &pipe);
}
