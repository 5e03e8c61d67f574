#include <stdio.h>

#include "common/base/clock.h"
#include "deploy/cli/doctor/doctor.h"
#include "worker/lib/group.h"
#include "worker/lib/job_check.h"

enum {
    WARM_UP_FRACTION = 8
};

/* Bytes that go from one machine to one server and back. */
struct echo {
    struct group *job;
    struct member *member;
    uint32_t epoch;
    void *buffer;
    uint64_t bytes;
    struct segment segment; /* which a lane holds until the job has ended, if the echo fails */
    bool has_returned;
};

/* A new epoch numbers the servers anew. The caller has locked the loop. */
static enum status check_epoch(const struct echo *echo, struct error *error)
{
    if (echo->member->state == MEMBER_RUNNING && echo->member->roster->epoch == echo->epoch)
        return STATUS_OK;
    return FAIL(error, STATUS_PEER, "saw the servers or their connections change");
}

static enum status interrupt_echo(void *owner, struct error *error)
{
    const struct echo *echo = owner;
    loop_lock(echo->job->info.loop);
    enum status status = check_epoch(echo, error);
    loop_unlock(echo->job->info.loop);
    return status;
}

static void note_return(struct segment *segment)
{
    struct echo *echo = segment->owner;
    member_signal(echo->member, &echo->has_returned);
}

static enum status bounce(struct echo *echo, struct lane *lane, uint32_t machine, uint32_t reducer,
                          uint64_t bytes, struct error *error)
{
    echo->has_returned = false;
    echo->segment = (struct segment){
        .description = {.collective = COLLECTIVE_PROBE, .count = bytes, .dtype = DTYPE_U8},
        .count = bytes,
        .dtype = DTYPE_U8,
        .divisor = 1,
        .source = (uint16_t)machine,
        .target = (uint16_t)machine,
        .deal = {DEAL_DIRECT, .reducer = reducer},
        .input = echo->buffer,
        .output = echo->buffer,
        .done = note_return,
        .owner = echo,
    };
    lane_append(lane, &echo->segment);
    return member_await(echo->member, &echo->has_returned, (struct interrupt){interrupt_echo, echo},
                        error);
}

static enum status print_link(const struct echo *echo, uint32_t id, uint32_t reducer,
                              double seconds, struct error *error)
{
    loop_lock(echo->job->info.loop);
    enum status status = check_epoch(echo, error);
    if (status == STATUS_OK) {
        const struct conn *conn = echo->member->mesh.lanes[id].to_servers[reducer];
        printf("%-8s %s to %s over %s: %.3g Gbit/s each way\n", "link",
               roster_own_label(echo->job->info.roster), conn->peer, conn->route,
               (double)echo->bytes * 8e-9 / seconds);
    }
    loop_unlock(echo->job->info.loop);
    return status;
}

/* Every member of the lane takes part in each echo, but only one at a time sends data. */
static enum status time_lane(struct echo *echo, uint32_t index, struct error *error)
{
    const struct roster *roster = echo->job->info.roster;
    uint32_t id = roster_data_lane(roster, roster_own_local_rank(roster), index, ORDER_PRIORITY);
    struct lane *lane = lanes_data(&echo->job->lanes, index, ORDER_PRIORITY);
    for (uint32_t reducer = 0; reducer < roster->reducer_count; reducer++) {
        for (uint32_t machine = 0; machine < roster->machine_count; machine++) {
            if (roster_member(roster, id, machine) == roster_server(roster, id, reducer))
                continue;
            TRY(bounce(echo, lane, machine, reducer, echo->bytes / WARM_UP_FRACTION, error));
            double began = clock_now();
            TRY(bounce(echo, lane, machine, reducer, echo->bytes, error));
            if (machine == roster_own_machine(roster))
                TRY(print_link(echo, id, reducer, clock_now() - began, error));
        }
    }
    return STATUS_OK;
}

/* What the job measured when it began. */
static void print_rates(const struct roster *roster)
{
    uint32_t workers = roster_worker_count(roster);
    for (uint32_t i = 0; i < roster->node_count; i += i < workers ? roster->local_size : 1) {
        const struct node *node = &roster->nodes[i];
        uint32_t reducer = 0;
        while (reducer < roster->reducer_count && roster->reducers[reducer].node != i)
            reducer++;
        if (reducer == roster->reducer_count)
            printf("%-8s %s gets no share; the scheduler's log has its rate\n", "link",
                   node->label);
        else if (node->rate > 0)
            printf("%-8s %s uses %s, and the shares count on %.3g Gbit/s\n", "link", node->label,
                   node->uses_rdma ? "RDMA" : "TCP", (double)node->rate * 8e-9);
    }
}

/* A machine's ranks may share a NIC, so they take turns. */
static enum status time_lanes(gradsum_context *context, struct echo *echo, struct error *error)
{
    const struct roster *roster = echo->job->info.roster;
    TRY(job_check(gradsum_alloc(context, echo->bytes, &echo->buffer), error));
    if (roster->self == 0)
        print_rates(roster);

    /* One link at a time would look like a job that has fallen behind. */
    loop_lock(echo->job->info.loop);
    echo->job->info.runtime->windows[0].measured = NULL;
    loop_unlock(echo->job->info.loop);
    for (uint32_t turn = 0; turn < roster->local_size; turn++) {
        uint64_t count =
            turn == roster_own_local_rank(roster) ? roster->geometry.lanes_per_order : 0;
        for (uint32_t index = 0; index < count; index++)
            TRY(time_lane(echo, index, error));
        TRY(job_check(gradsum_barrier(context, NULL, NULL), error));
    }
    return STATUS_OK;
}

enum status doctor_time_links(uint64_t bytes, struct error *error)
{
    gradsum_context *context = NULL;
    TRY(job_check(gradsum_init(NULL, &context), error));
    struct group *job = (struct group *)context;
    struct echo echo = {job, job->info.runtime->member, job->info.roster->epoch, .bytes = bytes};
    if (time_lanes(context, &echo, error) != STATUS_OK)
        gradsum_abort(context, error->message);
    return job_check(gradsum_finalize(context), error);
}
