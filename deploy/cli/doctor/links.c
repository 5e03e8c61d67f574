#include <stdio.h>
#include <unistd.h>

#include "deploy/cli/doctor/doctor.h"
#include "gradsum.h"
#include "worker/lib/context.h"
#include "worker/lib/lane/probe.h"

static enum status check(gradsum_status status, struct error *error)
{
    if (status == GRADSUM_OK)
        return STATUS_OK;
    return FAIL(error, (enum status)status, "%s", gradsum_last_error());
}

/* Every member of the lane takes part in each echo, but only one at a time sends data. */
static enum status time_lane(gradsum_context *context, uint32_t lane_index, struct echo echo,
                             struct error *error)
{
    struct member *member = &context->member;
    const struct roster *roster = member->latest;
    uint32_t id =
        roster_data_lane(roster, roster_own_local_rank(roster), lane_index, ORDER_PRIORITY);
    struct lane *lane = context->lanes.data[lane_index][ORDER_PRIORITY];
    for (uint32_t reducer = 0; reducer < roster->reducer_count; reducer++) {
        const struct conn *conn = member->mesh.lanes[id].to_servers[reducer];
        lane_pin(lane, conn);
        for (echo.machine = 0; echo.machine < roster->machine_count; echo.machine++) {
            double seconds = 0;
            if (roster_member(roster, id, echo.machine) == roster_server(roster, id, reducer))
                continue;
            TRY(probe_echo(&member->mesh, lane, member_epoch_interrupt(member), &echo, &seconds,
                           error));
            if (echo.machine == roster_own_machine(roster))
                printf("%-8s %s to %s over %s: %.3g Gbit/s each way\n", "link",
                       roster_own_label(roster), conn->peer, conn->route,
                       (double)echo.bytes * 8e-9 / seconds);
        }
    }
    return STATUS_OK;
}

/* A machine's ranks may share a NIC, so they take turns. */
static enum status time_lanes(gradsum_context *context, uint64_t bytes, struct error *error)
{
    const struct roster *roster = context->member.roster;
    struct echo echo = {.bytes = bytes};
    TRY(check(gradsum_alloc(context, bytes, &echo.buffer), error));
    for (uint32_t turn = 0; turn < roster->local_size; turn++) {
        uint64_t lanes_per_order =
            turn == roster_own_local_rank(roster) ? roster->geometry.lanes_per_order : 0;
        for (uint32_t lane_index = 0; lane_index < lanes_per_order; lane_index++)
            TRY(time_lane(context, lane_index, echo, error));
        TRY(check(gradsum_barrier(context, NULL, NULL), error));
    }
    return STATUS_OK;
}

enum status doctor_time_links(uint64_t bytes, struct error *error)
{
    gradsum_context *context = NULL;
    TRY(context_open(environ, (struct interrupt){0}, SERVERS_ARE_FIXED, &context, error));
    if (time_lanes(context, bytes, error) != STATUS_OK)
        gradsum_abort(context, error->message);
    return check(gradsum_finalize(context), error);
}
