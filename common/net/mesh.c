#include "common/net/mesh.h"

#include <stdlib.h>

#include "common/net/transport/pipe.h"
#include "common/net/transport/shm.h"
#include "common/net/verbs/fabric.h"

enum {
    SPARE_TRUNK_CHUNKS = 4 /* so that a chunk always fits beside what is not yet credited */
};

struct trunk_end {
    struct trunk *trunk;
    bool is_members;
};

static void report_failure(const struct route *route, struct error *error)
{
    const struct mesh *mesh = route->owner;
    error_prefix(error, "%s ", roster_own_label(mesh->roster));
    fault_report(mesh->faults, error);
}

static struct conn_params params_for(const struct mesh *mesh, uint32_t thread, uint32_t peer)
{
    return (struct conn_params){
        .loop = mesh_loop(mesh, thread),
        .faults = mesh->faults,
        .self = roster_own_label(mesh->roster),
        .peer = mesh->roster->nodes[peer].label,
        .fabric = mesh->fabric,
        .rail = thread,
        .peer_index = peer,
    };
}

static struct route route_for(struct mesh *mesh, enum purpose purpose, uint32_t lane,
                              struct conn_params params)
{
    bool is_local = roster_shares_memory(mesh->roster, params.peer_index);
    return (struct route){
        .purpose = purpose,
        .lane = lane,
        .peer = mesh->roster->nodes[params.peer_index],
        .patience = mesh->patience,
        .transport = is_local       ? &shm_transport
                     : mesh->fabric ? &verbs_transport
                                    : NULL,
        .params = params,
        .failed = report_failure,
        .owner = mesh,
    };
}

/* ---- The job's own lanes ---- */

static void count_made(struct mesh *mesh)
{
    if (--mesh->missing_count == 0)
        loop_post(mesh->loops[0], mesh->connected);
}

/* A peer that dials twice has given the first connection up. It reports the loss of the second. */
static void take_lane_conn(const struct route *route, struct conn *conn)
{
    struct conn **place = route->subject;
    if (*place) {
        conn->ops->destroy(conn);
        return;
    }
    *place = conn;
    count_made(route->owner);
}

static struct route lane_route(struct mesh *mesh, uint32_t lane, uint32_t reducer, uint32_t peer,
                               struct conn **place)
{
    struct conn_params params = params_for(mesh, roster_lane_thread(mesh->roster, lane), peer);
    params.ring_bytes = roster_ring_bytes(mesh->roster, lane, reducer);
    params.chunk_bytes = roster_lane_chunk(mesh->roster, lane);
    struct route route = route_for(mesh, PURPOSE_LANE, lane, params);
    route.made = take_lane_conn;
    route.subject = place;
    return route;
}

static bool admit_lane(struct mesh *mesh, const struct hello *hello, struct route *route)
{
    const struct roster *roster = mesh->roster;
    uint32_t machine = hello->from / roster->local_size;
    if (hello->lane >= roster_lane_count(roster) || !mesh->lanes[hello->lane].to_members ||
        roster_member(roster, hello->lane, machine) != hello->from)
        return false;
    const struct mesh_lane *lane = &mesh->lanes[hello->lane];
    *route = lane_route(mesh, hello->lane, lane->reducer, hello->from, &lane->to_members[machine]);
    return true;
}

/* Decides which ends of the lane this node has, and joins them if it has both. */
static enum status plan_lane(struct mesh *mesh, uint32_t id, struct error *error)
{
    const struct roster *roster = mesh->roster;
    struct mesh_lane *lane = &mesh->lanes[id];
    while (lane->reducer < roster->reducer_count &&
           roster_server(roster, id, lane->reducer) != roster->self)
        lane->reducer++;

    bool serves = lane->reducer < roster->reducer_count;
    bool is_member = roster->self < roster_worker_count(roster) &&
                     roster_member(roster, id, roster_own_machine(roster)) == roster->self;
    if (serves && !(lane->to_members = calloc(roster->machine_count, sizeof(struct conn *))))
        return FAIL_MEMORY(error, "connections");
    if (is_member && !(lane->to_servers = calloc(roster->reducer_count, sizeof(struct conn *))))
        return FAIL_MEMORY(error, "connections");
    mesh->missing_count +=
        (serves ? roster->machine_count : 0) + (is_member ? roster->reducer_count : 0);
    if (!serves || !is_member)
        return STATUS_OK;

    mesh->missing_count -= 2;
    struct route own = lane_route(mesh, id, lane->reducer, roster->self, NULL);
    return pipe_create(&own.params, &lane->to_servers[lane->reducer],
                       &lane->to_members[roster_own_machine(roster)], error);
}

static enum status dial_lane(struct mesh *mesh, uint32_t id, struct error *error)
{
    struct conn **to_servers = mesh->lanes[id].to_servers;
    for (uint32_t reducer = 0; to_servers && reducer < mesh->roster->reducer_count; reducer++) {
        struct route route = lane_route(mesh, id, reducer, roster_server(mesh->roster, id, reducer),
                                        &to_servers[reducer]);
        if (!to_servers[reducer])
            TRY(connector_dial(mesh->connector, &route, error));
    }
    return STATUS_OK;
}

static bool machine_sums(const struct roster *roster, uint32_t machine)
{
    for (uint32_t i = 0; i < roster->reducer_count; i++) {
        if (roster->reducers[i].node == machine * roster->local_size)
            return true;
    }
    return false;
}

static void count_trial(const struct route *route, struct conn *conn)
{
    (void)conn;
    count_made(route->owner);
}

/* A machine that has no share gets one when servers leave, so the first epoch tries its ports. */
static enum status dial_trials(struct mesh *mesh, struct error *error)
{
    const struct roster *roster = mesh->roster;
    if (roster->epoch != 1 || roster->self >= roster_worker_count(roster))
        return STATUS_OK;
    for (uint32_t machine = 0; machine < roster->machine_count; machine++) {
        uint32_t peer = machine * roster->local_size + roster_own_local_rank(roster);
        if (peer == roster->self || machine_sums(roster, machine))
            continue;
        struct route route = route_for(mesh, PURPOSE_TRIAL, 0, params_for(mesh, 0, peer));
        route.made = count_trial;
        mesh->missing_count++;
        TRY(connector_dial(mesh->connector, &route, error));
    }
    return STATUS_OK;
}

/* ---- Trunks ---- */

/* No group gives a worker more than half of a lane, nor a server more than its part among them. */
static struct conn_params trunk_params_for(const struct mesh *mesh, uint32_t thread, uint32_t peer,
                                           uint32_t server)
{
    const struct roster *roster = mesh->roster;
    uint32_t worker_count = roster_worker_count(roster);
    uint32_t parts = server < worker_count ? 2 : roster->node_count - worker_count;
    struct conn_params params = params_for(mesh, thread, peer);
    params.chunk_bytes =
        max_u64(roster->geometry.chunk_bytes, roster_lane_chunk(roster, roster_vote_lane(roster)));
    params.ring_bytes = roster->geometry.window_bytes / roster->local_size / parts +
                        SPARE_TRUNK_CHUNKS * frame_span(params.chunk_bytes);
    return params;
}

static bool keep_trunk(struct mesh *mesh, struct trunk *trunk, bool is_members)
{
    struct trunk_end *end = trunk ? fifo_push(&mesh->trunks) : NULL;
    if (end)
        *end = (struct trunk_end){trunk, is_members};
    else if (trunk)
        trunk_destroy(trunk);
    return end != NULL;
}

static void take_server_end(const struct route *route, struct conn *conn)
{
    struct mesh *mesh = route->owner;
    struct trunk *trunk = trunk_for_server(&route->params, mesh->streams);
    if (keep_trunk(mesh, trunk, false)) {
        trunk_attach(trunk, conn);
        return;
    }
    conn->ops->destroy(conn);
    FAULT(mesh->faults, STATUS_MEMORY, "%s ran out of memory", route->params.self);
}

static struct route server_end_route(struct mesh *mesh, uint32_t thread, uint32_t member)
{
    struct route route = route_for(mesh, PURPOSE_TRUNK, thread,
                                   trunk_params_for(mesh, thread, member, mesh->roster->self));
    route.made = take_server_end;
    return route;
}

static void take_member_end(const struct route *route, struct conn *conn)
{
    trunk_attach(route->subject, conn);
}

static enum status join_own_ends(struct mesh *mesh, struct trunk *trunk, struct error *error)
{
    struct route route = server_end_route(mesh, 0, mesh->roster->self);
    struct conn *member_end = NULL, *server_end = NULL;
    TRY(pipe_create(&route.params, &member_end, &server_end, error));
    trunk_attach(trunk, member_end);
    take_server_end(&route, server_end);
    return STATUS_OK;
}

static void dial_trunk(void *owner, struct trunk *trunk)
{
    struct mesh *mesh = owner;
    const struct conn_params *params = trunk_params(trunk);
    struct route route = route_for(mesh, PURPOSE_TRUNK, params->rail, *params);
    struct error error;
    route.made = take_member_end;
    route.subject = trunk;
    if ((params->peer_index == mesh->roster->self
             ? join_own_ends(mesh, trunk, &error)
             : connector_dial(mesh->connector, &route, &error)) != STATUS_OK)
        report_failure(&route, &error);
}

static struct trunk *trunk_to(struct mesh *mesh, uint32_t server, uint32_t thread)
{
    for (size_t i = 0; i < mesh->trunks.count; i++) {
        const struct trunk_end *end = fifo_at(&mesh->trunks, i);
        const struct conn_params *params = trunk_params(end->trunk);
        if (end->is_members && params->peer_index == server && params->rail == thread)
            return end->trunk;
    }
    struct conn_params params = trunk_params_for(mesh, thread, server, server);
    params.loop = mesh->loops[0];
    struct trunk *trunk = trunk_for_member(&params, dial_trunk, mesh);
    return keep_trunk(mesh, trunk, true) ? trunk : NULL;
}

/* A worker keeps all of its groups on loop 0. */
enum status mesh_open_stream(struct mesh *mesh, uint32_t server, uint32_t thread,
                             const struct stream_header *header, struct conn **opened,
                             struct error *error)
{
    bool is_worker = server < roster_worker_count(mesh->roster);
    struct trunk *trunk = trunk_to(mesh, server, is_worker ? 0 : thread);
    if (!trunk)
        return FAIL_MEMORY(error, "a group's connections");
    return trunk_open_stream(trunk, header, opened, error);
}

/* ---- Epochs ---- */

static bool admit(void *owner, const struct hello *hello, struct route *route)
{
    struct mesh *mesh = owner;
    if (hello->purpose == PURPOSE_LANE)
        return admit_lane(mesh, hello, route);
    *route = server_end_route(mesh, hello->lane, hello->from);
    return hello->purpose == PURPOSE_TRUNK && hello->lane < mesh->roster->local_size;
}

enum status mesh_listen(struct mesh *mesh, struct connector_params params, const char *address,
                        int *port, struct error *error)
{
    params.loop = mesh->loops[0];
    params.admit = admit;
    params.owner = mesh;
    return connector_open(&params, address, port, &mesh->connector, error);
}

static enum status dial_all(struct mesh *mesh, struct error *error)
{
    const struct roster *roster = mesh->roster;
    if (!mesh->connector)
        return FAIL(error, STATUS_PEER, "got a malformed roster from the scheduler");
    if (!(mesh->lanes = calloc(roster_lane_count(roster), sizeof *mesh->lanes)))
        return FAIL_MEMORY(error, "connections");
    for (uint32_t id = 0; id < roster_lane_count(roster); id++)
        TRY(plan_lane(mesh, id, error));
    size_t trial_ends = roster->epoch == 1 ? 2 * roster->machine_count : 0;
    TRY(connector_begin_epoch(mesh->connector, roster, mesh->missing_count + trial_ends, error));
    for (uint32_t id = 0; id < roster_lane_count(roster); id++)
        TRY(dial_lane(mesh, id, error));
    return dial_trials(mesh, error);
}

enum status mesh_connect(struct mesh *mesh, const struct roster *roster, double patience,
                         struct error *error)
{
    mesh->roster = roster;
    mesh->patience = patience;
    mesh->trunks = FIFO_OF(struct trunk_end);
    mesh->missing_count = 1;
    if (roster_has_lanes(roster))
        TRY(dial_all(mesh, error));
    count_made(mesh);
    return STATUS_OK;
}

enum status mesh_add_loops(struct mesh *mesh, uint32_t count, struct error *error)
{
    for (; mesh->loop_count < count; mesh->loop_count++)
        TRY(loop_create(&mesh->loops[mesh->loop_count], error));
    return STATUS_OK;
}

enum status mesh_resume(struct mesh *mesh, struct error *error)
{
    for (uint32_t i = 1; i < mesh->loop_count; i++)
        TRY(loop_start(mesh->loops[i], error));
    return STATUS_OK;
}

static struct trunk *trunk_at(const struct mesh *mesh, size_t index)
{
    return ((struct trunk_end *)fifo_at(&mesh->trunks, index))->trunk;
}

static void halt_conns(struct conn **conns, uint32_t count)
{
    for (uint32_t i = 0; conns && i < count; i++) {
        if (conns[i] && conns[i]->ops->halt)
            conns[i]->ops->halt(conns[i]);
    }
}

void mesh_pause(struct mesh *mesh)
{
    for (uint32_t i = 1; i < mesh->loop_count; i++)
        loop_stop(mesh->loops[i]);
    for (uint32_t id = 0; mesh->lanes && id < roster_lane_count(mesh->roster); id++)
        halt_conns(mesh->lanes[id].to_servers, mesh->roster->reducer_count);
    for (size_t i = 0; i < mesh->trunks.count; i++)
        trunk_halt(trunk_at(mesh, i));
}

static void destroy_conns(struct conn **conns, uint32_t count)
{
    for (uint32_t i = 0; conns && i < count; i++) {
        if (conns[i])
            conns[i]->ops->destroy(conns[i]);
    }
    free(conns);
}

void mesh_disconnect(struct mesh *mesh)
{
    if (mesh->connector)
        connector_end_epoch(mesh->connector);
    for (uint32_t id = 0; mesh->lanes && id < roster_lane_count(mesh->roster); id++) {
        destroy_conns(mesh->lanes[id].to_servers, mesh->roster->reducer_count);
        destroy_conns(mesh->lanes[id].to_members, mesh->roster->machine_count);
    }
    for (size_t i = 0; i < mesh->trunks.count; i++)
        trunk_destroy(trunk_at(mesh, i));
    if (mesh->loop_count > 0)
        loop_cancel(mesh->loops[0], mesh->connected);
    fifo_free(&mesh->trunks);
    free(mesh->lanes);
    mesh->lanes = NULL;
    mesh->roster = NULL;
}

void mesh_close(struct mesh *mesh)
{
    connector_close(mesh->connector);
    fabric_close(mesh->fabric);
    for (uint32_t i = 0; i < mesh->loop_count; i++)
        loop_destroy(mesh->loops[i]);
}
