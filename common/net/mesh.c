#include "common/net/mesh.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/pages.h"
#include "common/control/timing.h"
#include "common/net/lazy.h"
#include "common/net/transport/pipe.h"
#include "common/net/transport/shm.h"
#include "common/net/verbs/fabric.h"

enum {
    SPARE_TRUNK_CHUNKS = 4, /* so that a chunk always fits beside what is not yet credited */
    TRIALS = 8,             /* of each role's ports, by each worker */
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

static bool is_colocated(const struct roster *roster, uint32_t server, uint32_t worker)
{
    return roster->nodes[server].colocated == 1 + worker / roster->local_size;
}

static struct conn_params params_for(struct mesh *mesh, uint32_t thread, uint32_t peer)
{
    const struct roster *roster = mesh->roster;
    bool is_near =
        is_colocated(roster, peer, roster->self) || is_colocated(roster, roster->self, peer);
    return (struct conn_params){
        .loop = mesh_loop(mesh, thread),
        .faults = mesh->faults,
        .self = roster_own_label(roster),
        .peer = roster->nodes[peer].label,
        .fabric = mesh->fabric,
        .rail = thread,
        .peer_index = peer,
        .forgets_payloads = true,
        .traffic = is_near ? NULL : &mesh->traffic[thread % mesh->loop_count],
    };
}

/* A peer that dials twice has given the first connection up. It reports the loss of the second. */
static void attach(const struct route *route, struct conn *conn)
{
    lazy_attach(route->subject, conn);
}

static void dial(struct route *route)
{
    struct mesh *mesh = route->owner;
    struct error error;
    route->patience = mesh->patience;
    if (route->purpose == PURPOSE_LANE && route->lane < roster_vote_lane(mesh->roster))
        mesh->was_used[route->lane] = true;
    if (connector_dial(mesh->connector, route, &error) != STATUS_OK)
        report_failure(route, &error);
}

static const struct transport *network_to(const struct mesh *mesh, const struct node *peer)
{
    const struct roster *roster = mesh->roster;
    bool uses_rdma = mesh->fabric && roster && roster->nodes[roster->self].uses_rdma;
    return uses_rdma && peer->uses_rdma ? &verbs_transport : NULL;
}

static bool may_have_long_paths(const struct roster *roster)
{
    return roster && (roster->measures || roster->round_trip >= LONG_ROUND_TRIP);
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
        .transport =
            is_local ? &shm_transport : network_to(mesh, &mesh->roster->nodes[params.peer_index]),
        .may_be_long = may_have_long_paths(mesh->roster),
        .params = params,
        .made = attach,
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

static void count_first(const struct route *route, struct conn *conn)
{
    struct mesh *mesh = route->owner;
    if (conn)
        attach(route, conn);
    mesh->round_trip = fmax(mesh->round_trip, route->round_trip);
    count_made(mesh);
}

static enum status dial_first(struct mesh *mesh, struct route route, struct error *error)
{
    route.made = count_first;
    mesh->missing_count++;
    return connector_dial(mesh->connector, &route, error);
}

static struct route lane_route(struct mesh *mesh, uint32_t lane, uint32_t reducer, uint32_t peer)
{
    struct conn_params params = params_for(mesh, roster_lane_thread(mesh->roster, lane), peer);
    params.ring_bytes = roster_ring_bytes(mesh->roster, lane, reducer);
    params.chunk_bytes = roster_lane_chunk(mesh->roster, lane);
    return route_for(mesh, PURPOSE_LANE, lane, params);
}

static bool admit_lane(struct mesh *mesh, const struct hello *hello, struct route *route)
{
    const struct roster *roster = mesh->roster;
    uint32_t machine = hello->from / roster->local_size;
    if (hello->lane >= roster_lane_count(roster) || !mesh->lanes[hello->lane].to_members ||
        roster_member(roster, hello->lane, machine) != hello->from || hello->from == roster->self)
        return false;
    *route = *lazy_route(mesh->lanes[hello->lane].to_members[machine]);
    return true;
}

/* One end for each machine or for each reducer, apart from this node's own. */
static enum status add_ends(struct mesh *mesh, uint32_t id, bool serves, size_t *total,
                            struct error *error)
{
    const struct roster *roster = mesh->roster;
    struct mesh_lane *lane = &mesh->lanes[id];
    uint32_t count = serves ? roster->machine_count : roster->reducer_count;
    struct conn **ends = *(serves ? &lane->to_members : &lane->to_servers) =
        calloc(count, sizeof(struct conn *));
    for (uint32_t i = 0; ends && i < count; i++) {
        uint32_t peer = serves ? roster_member(roster, id, i) : roster_server(roster, id, i);
        struct route route = lane_route(mesh, id, serves ? lane->reducer : i, peer);
        route.params.forgets_payloads = serves;
        if (peer != roster->self &&
            !(ends[i] = lazy_create(&route, mesh->loops[0], serves ? NULL : dial)))
            ends = NULL;
    }
    *total += count;
    return ends ? STATUS_OK : FAIL_MEMORY(error, "connections");
}

/* Decides which ends of the lane this node has, and joins them if it has both. */
static enum status plan_lane(struct mesh *mesh, uint32_t id, size_t *total, struct error *error)
{
    const struct roster *roster = mesh->roster;
    struct mesh_lane *lane = &mesh->lanes[id];
    while (lane->reducer < roster->reducer_count &&
           roster_server(roster, id, lane->reducer) != roster->self)
        lane->reducer++;
    if (lane->reducer == roster->reducer_count)
        return STATUS_OK;
    TRY(add_ends(mesh, id, true, total, error));
    if (roster->self >= roster_worker_count(roster))
        return STATUS_OK;
    TRY(add_ends(mesh, id, false, total, error));
    struct route own = lane_route(mesh, id, lane->reducer, roster->self);
    return pipe_create(&own.params, &lane->to_servers[lane->reducer],
                       &lane->to_members[lane->reducer], error);
}

/* All at once, so that servers which are out of reach cost one pause. */
static enum status dial_lane(struct mesh *mesh, uint32_t id, struct error *error)
{
    const struct roster *roster = mesh->roster;
    const struct mesh_lane *lane = &mesh->lanes[id];
    uint32_t lead = roster_lead(roster, 0);
    for (uint32_t i = 0; lane->to_servers && i < roster->reducer_count; i++) {
        bool is_wanted = id == roster_vote_lane(roster)
                             ? i == lead
                             : mesh->was_used[id] && roster->reducers[i].weight > 0;
        if (!is_wanted || i == lane->reducer)
            continue;
        lazy_note_dialled(lane->to_servers[i]);
        TRY(dial_first(mesh, *lazy_route(lane->to_servers[i]), error));
    }
    return STATUS_OK;
}

static enum status dial_trial(struct mesh *mesh, uint32_t peer, struct error *error)
{
    return dial_first(mesh, route_for(mesh, PURPOSE_TRIAL, 0, params_for(mesh, 0, peer)), error);
}

/* A port that cannot be reached should fail the job at its start, and not at its first use. */
static enum status dial_trials(struct mesh *mesh, struct error *error)
{
    const struct roster *roster = mesh->roster;
    uint32_t workers = roster_worker_count(roster), servers = roster->node_count - workers;
    if (roster->epoch != 1 || roster->self >= workers)
        return STATUS_OK;
    for (uint32_t i = 1; i < min_u64(roster->machine_count, 1 + TRIALS); i++)
        TRY(dial_trial(mesh, (roster->self + i * roster->local_size) % workers, error));
    for (uint32_t i = 0; i < min_u64(servers, TRIALS); i++)
        TRY(dial_trial(mesh, workers + (roster->self * TRIALS + i) % servers, error));
    return STATUS_OK;
}

/* ---- Trunks ---- */

/* Of a group's lane: hardly more than half for a machine, and for a spare server its part among the
 * spare ones. On a long path, one message needs all of the window. */
static double trunk_share(const struct roster *roster, uint32_t server)
{
    uint64_t spare_rates = 0;
    for (uint32_t i = roster_worker_count(roster); i < roster->node_count; i++)
        spare_rates += roster->nodes[i].rate;
    double of_machine = roster->round_trip < LONG_ROUND_TRIP ? 0.5 : 1;
    bool is_spare = server >= roster_worker_count(roster) && roster->nodes[server].rate > 0;
    return is_spare ? (double)roster->nodes[server].rate / (double)spare_rates : of_machine;
}

static struct conn_params trunk_params_for(struct mesh *mesh, uint32_t thread, uint32_t peer,
                                           uint32_t server)
{
    const struct roster *roster = mesh->roster;
    uint64_t window = roster->window_bytes / roster->local_size;
    struct conn_params params = params_for(mesh, thread, peer);
    params.chunk_bytes =
        max_u64(roster->geometry.chunk_bytes, roster_lane_chunk(roster, roster_vote_lane(roster)));
    params.ring_bytes = (uint64_t)((double)window * trunk_share(roster, server)) +
                        SPARE_TRUNK_CHUNKS * frame_span(params.chunk_bytes);
    return params;
}

/* Takes over `conn`, which may be NULL. */
static struct trunk *add_trunk(struct mesh *mesh, const struct conn_params *params,
                               struct conn *conn, bool is_members)
{
    struct stream_acceptor streams = is_members ? (struct stream_acceptor){0} : mesh->streams;
    bool takes_messages = params->loop == mesh->loops[0];
    struct message_sink messages = takes_messages ? mesh->messages : (struct message_sink){0};
    struct trunk *trunk = conn ? trunk_create(params, conn, streams, messages) : NULL;
    struct trunk_end *end = trunk ? fifo_push(&mesh->trunks) : NULL;
    if (end)
        *end = (struct trunk_end){trunk, is_members};
    else if (trunk)
        trunk_destroy(trunk);
    return end ? trunk : NULL;
}

static void take_server_end(const struct route *route, struct conn *conn)
{
    struct mesh *mesh = route->owner;
    if (!add_trunk(mesh, &route->params, conn, false))
        FAULT(mesh->faults, STATUS_MEMORY, "%s ran out of memory", route->params.self);
}

static struct route server_end_route(struct mesh *mesh, uint32_t thread, uint32_t member)
{
    struct route route = route_for(mesh, PURPOSE_TRUNK, thread,
                                   trunk_params_for(mesh, thread, member, mesh->roster->self));
    route.made = take_server_end;
    return route;
}

static struct trunk *trunk_to(struct mesh *mesh, uint32_t server, uint32_t thread)
{
    for (size_t i = 0; i < mesh->trunks.count; i++) {
        const struct trunk_end *end = fifo_at(&mesh->trunks, i);
        const struct conn_params *params = trunk_params(end->trunk);
        if (end->is_members && params->peer_index == server && params->rail == thread)
            return end->trunk;
    }
    struct route route =
        route_for(mesh, PURPOSE_TRUNK, thread, trunk_params_for(mesh, thread, server, server));
    struct conn *member_end = NULL, *server_end = NULL;
    struct error ignored;
    route.params.loop = mesh->loops[0];
    route.params.traffic = route.params.traffic ? mesh->traffic : NULL;
    if (server != mesh->roster->self)
        member_end = lazy_create(&route, mesh->loops[0], dial);
    else if (pipe_create(&route.params, &member_end, &server_end, &ignored) == STATUS_OK)
        take_server_end(&route, server_end);
    return add_trunk(mesh, &route.params, member_end, true);
}

/* A worker keeps all of its groups on loop 0. */
struct trunk *mesh_trunk_to_worker(struct mesh *mesh, uint32_t rank)
{
    return trunk_to(mesh, rank, 0);
}

enum status mesh_open_stream(struct mesh *mesh, uint32_t server, uint32_t thread,
                             const struct stream_header *header, struct conn **opened,
                             struct error *error)
{
    bool is_worker = server < roster_worker_count(mesh->roster);
    struct trunk *trunk =
        is_worker ? mesh_trunk_to_worker(mesh, server) : trunk_to(mesh, server, thread);
    if (!trunk)
        return FAIL_MEMORY(error, "a group's connections");
    return trunk_open_stream(trunk, header, opened, error);
}

/* ---- Epochs ---- */

struct route mesh_gauge_route(struct mesh *mesh, uint32_t thread, const struct node *peer)
{
    uint32_t loop = mesh->roster ? thread % mesh->loop_count : 0;
    return (struct route){
        .purpose = PURPOSE_GAUGE,
        .lane = thread,
        .peer = *peer,
        .patience = mesh->patience,
        .transport = network_to(mesh, peer),
        .may_be_long = may_have_long_paths(mesh->roster),
        .params = {mesh->loops[loop], .self = "a node", .peer = "a worker",
                   .ring_bytes = GAUGE_RING_BYTES, .chunk_bytes = GAUGE_CHUNK_BYTES,
                   .fabric = mesh->fabric, .rail = thread, .forgets_payloads = true,
                   .traffic = &mesh->traffic[loop]},
    };
}

void mesh_lock(const struct mesh *mesh, struct loop *loop)
{
    if (loop != mesh->loops[0])
        loop_lock(loop);
}

void mesh_unlock(const struct mesh *mesh, struct loop *loop)
{
    if (loop != mesh->loops[0])
        loop_unlock(loop);
}

static bool admit(void *owner, const struct hello *hello, struct route *route)
{
    struct mesh *mesh = owner;
    if (hello->purpose == PURPOSE_LANE)
        return admit_lane(mesh, hello, route);
    if (hello->purpose == PURPOSE_GAUGE) {
        *route = mesh->echo_route(mesh, hello->lane);
        route->transport = hello->flags & HELLO_LEAVES_SOCKET ? &verbs_transport : NULL;
        return mesh->fabric || !route->transport;
    }
    *route = server_end_route(mesh, hello->lane, hello->from);
    return hello->purpose == PURPOSE_TRUNK && hello->lane < mesh->roster->local_size;
}

enum status mesh_listen(struct mesh *mesh, struct connector_params params, const char *address,
                        int *port, struct error *error)
{
    params.loop = mesh->loops[0];
    params.admit = admit;
    params.owner = mesh;
    if (!(mesh->zeros = pages_map(GAUGE_CHUNK_BYTES)))
        return FAIL_MEMORY(error, "measuring the links");
    return connector_open(&params, address, port, &mesh->connector, error);
}

static enum status dial_all(struct mesh *mesh, struct error *error)
{
    const struct roster *roster = mesh->roster;
    if (!mesh->connector)
        return FAIL(error, STATUS_PEER, "got a malformed roster from the scheduler");
    if (!(mesh->lanes = calloc(roster_lane_count(roster) + 1, sizeof *mesh->lanes)))
        return FAIL_MEMORY(error, "connections");
    size_t count = 2 * ((size_t)roster_worker_count(roster) + TRIALS); /* trunks and trials */
    for (uint32_t id = 0; id < roster_lane_count(roster); id++)
        TRY(plan_lane(mesh, id, &count, error));
    TRY(connector_begin_epoch(mesh->connector, roster, count, error));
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
    mesh->round_trip = 0;
    if (roster_has_lanes(roster) || roster->measures)
        TRY(dial_all(mesh, error));
    else if (mesh->connector)
        TRY(connector_begin_epoch(mesh->connector, roster, 2 * (size_t)roster->local_size, error));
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

enum status mesh_open_fabric(struct mesh *mesh, const struct settings *settings,
                             const char *address, const char *label, struct error *error)
{
    struct reporter owner = {mesh->loops[0], mesh->faults, label};
    if (fabric_open(settings, address, owner, &mesh->fabric, error) == STATUS_OK &&
        fabric_register(mesh->fabric, mesh->zeros, GAUGE_CHUNK_BYTES, error) == STATUS_OK)
        return STATUS_OK;
    mesh_close_fabric(mesh);
    return error->status;
}

void mesh_close_fabric(struct mesh *mesh)
{
    fabric_withdraw(mesh->fabric, mesh->zeros);
    fabric_close(mesh->fabric);
    mesh->fabric = NULL;
}

void mesh_close(struct mesh *mesh)
{
    connector_close(mesh->connector);
    mesh_close_fabric(mesh);
    pages_unmap(mesh->zeros, GAUGE_CHUNK_BYTES);
    for (uint32_t i = 0; i < mesh->loop_count; i++)
        loop_destroy(mesh->loops[i]);
}
