#include "server/server.h"

#include <unistd.h>

#include "common/base/clock.h"
#include "common/net/verbs/fabric.h"

enum {
    USUAL_THREADS = 4,
    BYTES_PER_SECOND_OF_THREAD = 1000 * 1000 * 1000, /* about what it can sum over TCP */
};

static struct server_node *server_of(struct member *member)
{
    return CONTAINER_OF(member, struct server_node, member);
}

static uint32_t count_lanes(const struct roster *roster)
{
    return roster->local_size * (uint32_t)roster->geometry.lanes_per_order;
}

static uint32_t count_loops(const struct member *member)
{
    const struct roster *roster = member->roster;
    uint64_t by_rate = min_u64(roster->nodes[roster->self].rate / BYTES_PER_SECOND_OF_THREAD,
                               member->joiner.place.cpu_count);
    uint64_t most = member->settings->engine_threads ? (uint64_t)member->settings->engine_threads
                                                     : max_u64(by_rate, USUAL_THREADS);
    return (uint32_t)clamp_u64(count_lanes(roster), 1, most);
}

/* The main thread keeps the cores that the process was given. */
static void place_threads(struct server_node *server)
{
    const struct mesh *mesh = &server->member.mesh;
    const struct roster *roster = mesh->roster;
    const struct ports *ports =
        roster->nodes[roster->self].uses_rdma ? fabric_ports(mesh->fabric) : NULL;
    server->has_placed_threads |= ports != NULL;
    for (uint32_t i = 0; server->has_placed_threads && i < mesh->loop_count; i++) {
        cpu_set_t cores;
        if ((ports &&
             ports_place_thread(ports, count_lanes(roster), mesh->loop_count, i, &cores)) ||
            sched_getaffinity(getpid(), sizeof cores, &cores) == 0)
            loop_bind(mesh->loops[i], &cores);
    }
}

static enum status attach(struct member *member, struct error *error)
{
    place_threads(server_of(member));
    TRY(engines_attach(&server_of(member)->engines, error));
    member_report_ready(member, (Gs__Ready)GS__READY__INIT);
    if (!member->roster->measures)
        log_info("%s is serving", roster_own_label(member->roster));
    return STATUS_OK;
}

static void detach(struct member *member)
{
    engines_detach(&server_of(member)->engines);
}

static void end(struct member *member, const struct error *verdict)
{
    (void)member, (void)verdict;
}

static void hear(struct member *member, const Gs__Envelope *envelope)
{
    if (envelope->body_case != GS__ENVELOPE__BODY_STATUS_QUERY)
        return;
    Gs__Activity activity = GS__ACTIVITY__INIT;
    activity.status_query = envelope->status_query->number;
    activity.clock = clock_now();
    member_send(member, ENVELOPE(ACTIVITY, activity, &activity));
}

enum status server_start(struct server_node *server, const struct settings *settings,
                         struct error *error)
{
    static const struct member_role role = {ROLE_SERVER, count_loops, NULL, attach,
                                            detach,      end,         hear, NULL};
    struct member *member = &server->member;
    server->has_placed_threads = false;
    TRY(member_open(member, settings, &role, engines_init(&server->engines, &member->mesh), error));
    return member_join(member, error);
}

void server_close(struct server_node *server)
{
    member_stop(&server->member);
    member_close(&server->member);
}
