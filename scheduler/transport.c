#include "scheduler/transport.h"

static const char *problem_of(const Gs__Join *join)
{
    return join->rdma == GS__RDMA__RDMA_FORBIDDEN ? "is set to use TCP" : join->rdma_problem;
}

static bool any_has(const struct membership *membership, Gs__Rdma rdma)
{
    const struct peer *peer = membership->newest;
    while (peer && peer->join->rdma != rdma)
        peer = peer->older;
    return peer;
}

static void set_all(const struct membership *membership, bool uses_rdma)
{
    for (const struct peer *peer = membership->newest; peer; peer = peer->older)
        peer->join->node->uses_rdma = uses_rdma;
    for (const struct peer *peer = membership->standing_by; peer; peer = peer->older)
        peer->join->node->uses_rdma = uses_rdma;
}

void transport_choose(const struct membership *membership)
{
    const struct peer *first = membership->nodes[0], *obstacle = NULL;
    bool is_one_host = membership_is_one_host(membership);
    for (const struct peer *peer = membership->newest; peer; peer = peer->older) {
        if (!join_offers_rdma(peer->join))
            obstacle = peer;
    }
    set_all(membership, membership->requiring_rdma_count > 0 || (!obstacle && !is_one_host));

    bool has_ports = any_has(membership, GS__RDMA__RDMA_AVAILABLE) ||
                     any_has(membership, GS__RDMA__RDMA_UNUSABLE);
    if (first->join->node->uses_rdma)
        log_info("the job uses RDMA");
    else if (obstacle && has_ports && !is_one_host)
        log_warning("the job uses TCP and not RDMA, as %s %s", obstacle->label,
                    problem_of(obstacle->join));
}

void transport_follow(const struct membership *membership, const struct peer *server)
{
    bool job_uses_rdma = membership->nodes[0]->join->node->uses_rdma;
    server->join->node->uses_rdma = job_uses_rdma && join_offers_rdma(server->join);
    if (job_uses_rdma && !join_offers_rdma(server->join))
        log_warning("%s uses TCP and not RDMA, as it %s", server->label, problem_of(server->join));
}

bool transport_may_fall_back(const struct membership *membership, const struct peer *peer)
{
    return peer->join->node->uses_rdma && peer->join->rdma != GS__RDMA__RDMA_REQUIRED &&
           membership->requiring_rdma_count == 0;
}

void transport_fall_back(const struct membership *membership, const struct peer *server,
                         const char *cause)
{
    log_warning("%s uses TCP and not RDMA, as %s", server ? server->label : "the job", cause);
    if (server)
        server->join->node->uses_rdma = false;
    else
        set_all(membership, false);
}
