#include "tests/simulation/world/network.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/fifo.h"
#include "common/net/transport/pipe.h"

struct parcel {
    struct frame frame;
    const void *borrowed;
    char *copy; /* NULL until the payload has been read */
};

struct end {
    struct conn conn;
    struct host *host; /* NULL until it has come to this epoch */
    struct loop *loop;
    struct end *other;
    uint32_t peer;
    uint64_t ring_bytes;
    bool is_closed, is_broken;

    /* What is sent to this end, oldest first: consumed but still valid, arrived, on its way. */
    struct line line;
    struct fifo parcels;
    size_t consumed, arrived;
    uint64_t arrived_bytes; /* of all up to `arrived` */
};

struct link {
    uint32_t key[4]; /* epoch, lane, machine and reducer; first, for searches */
    struct end member, server;
};

static void *links;
static struct link *last_used;

__typeof__(roster_ring_bytes) __real_roster_ring_bytes, __wrap_roster_ring_bytes;

/* Real rings have so much slack that a lane hardly ever has to wait for room in one. */
uint64_t __wrap_roster_ring_bytes(const struct roster *roster, uint32_t lane, uint32_t reducer)
{
    uint64_t slack = job.shape.has_tight_rings ? frame_span(roster_lane_chunk(roster, lane)) : 0;
    return __real_roster_ring_bytes(roster, lane, reducer) - slack;
}

static struct end *end_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct end, conn);
}

static struct parcel *parcel_at(const struct end *end, size_t index)
{
    return fifo_at(&end->parcels, index);
}

static void read_payload(struct parcel *parcel)
{
    size_t bytes = frame_payload_bytes(&parcel->frame);
    parcel->copy = allocate(bytes);
    if (bytes > 0)
        memcpy(parcel->copy, parcel->borrowed, bytes);
}

/* A result stays readable even when spoilt, as it would in a ring. */
static void drop_oldest(struct end *end)
{
    struct parcel *parcel = parcel_at(end, 0);
    memset(parcel->copy, 0xa5, frame_payload_bytes(&parcel->frame));
    if (parcel->frame.type == FRAME_CHUNK)
        free(parcel->copy);
    end->arrived_bytes -= frame_span(parcel->frame.bytes) * (parcel->frame.type != FRAME_SUMMONS);
    fifo_pop(&end->parcels);
    end->consumed--;
    end->arrived--;
}

static void spoil_old_results(struct end *end)
{
    while (end->consumed > 0 &&
           end->arrived_bytes >= end->ring_bytes + frame_span(parcel_at(end, 0)->frame.bytes))
        drop_oldest(end);
}

static void wake_reader(void *subject)
{
    struct end *end = subject;
    if (!end->is_closed)
        loop_post(end->loop, end->conn.reader);
}

static void arrive(void *subject)
{
    struct end *end = subject;
    const struct end *sender = end->other;
    struct parcel *parcel = parcel_at(end, end->arrived);
    end->is_broken |= !parcel->copy && (sender->is_closed || sender->host->has_verdict);
    if (end->is_broken || end->is_closed)
        return;
    if (!parcel->copy)
        read_payload(parcel);
    end->arrived++;
    end->arrived_bytes += frame_span(parcel->frame.bytes) * (parcel->frame.type != FRAME_SUMMONS);
    if (parcel->frame.type == FRAME_CHUNK) {
        last_used = CONTAINER_OF(end, struct link, server);
        if (end->arrived_bytes > end->ring_bytes)
            fail("%s overran a ring of %d bytes", sender->host->name, (int)end->ring_bytes);
    }
    spoil_old_results(end);
    if (end->host)
        wake_reader(end);
}

static void send_frame(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct end *sender = end_of(conn), *end = sender->other;
    struct parcel *parcel = fifo_push(&end->parcels);
    if (!parcel)
        fail("out of memory");
    *parcel = (struct parcel){*frame, payload, NULL};
    if (one_in(2))
        read_payload(parcel);
    job.tally->settled_chunks += (frame->flags & FRAME_IS_SETTLED) != 0;
    soon_in_line(&end->line, &job.world, arrive, end);
}

static const struct frame *peek(struct conn *conn, const void **payload)
{
    struct end *end = end_of(conn);
    if (end->consumed == end->arrived)
        return NULL;
    *payload = parcel_at(end, end->consumed)->copy;
    return &parcel_at(end, end->consumed)->frame;
}

static void consume(struct conn *conn)
{
    struct end *end = end_of(conn);
    if (parcel_at(end, end->consumed++)->frame.type == FRAME_CHUNK)
        drop_oldest(end);
}

static void report_link_fault(struct end *end, enum link_fault_kind kind)
{
    struct error error;
    if (end->is_closed)
        return;
    const struct mesh *mesh = &end->host->context.member.mesh;
    error_set(&error, STATUS_PEER, "%s lost its connection to %s", roster_own_label(mesh->roster),
              end->conn.peer);
    error.link_fault = (struct link_fault){kind, end->peer};
    fault_report(mesh->faults, &error);
}

static void notice_closing(void *end)
{
    report_link_fault(end, LINK_FAULT_CLOSED);
}

static void notice_silence(void *end)
{
    report_link_fault(end, LINK_FAULT_FAILED);
}

static void close_end(struct conn *conn)
{
    struct end *end = end_of(conn);
    end->is_closed = true;
    if (end->other->host)
        soon(&end->other->host->actor, notice_closing, end->other);
}

static const struct conn_ops ops = {
    .send = send_frame, .peek = peek, .consume = consume, .destroy = close_end};

static int compare_links(const void *one, const void *other)
{
    return memcmp(one, other, sizeof((struct link *)0)->key);
}

static struct link *link_for(const struct roster *roster, uint32_t lane, uint32_t machine,
                             uint32_t reducer)
{
    struct link *link = allocate(sizeof *link);
    struct end blank = {
        .conn.ops = &ops,
        .ring_bytes = roster_ring_bytes(roster, lane, reducer),
        .parcels = FIFO_OF(struct parcel),
    };
    *link = (struct link){{roster->epoch, lane, machine, reducer}, blank, blank};
    link->member.other = &link->server;
    link->server.other = &link->member;
    struct link **found = tsearch(link, &links, compare_links);
    if (!found)
        fail("out of memory");
    if (*found != link)
        free(link);
    return *found;
}

static struct conn *take_end(struct host *host, struct end *end, uint32_t lane, uint32_t peer)
{
    const struct mesh *mesh = &host->context.member.mesh;
    end->host = host;
    end->loop = mesh_loop(mesh, lane);
    end->peer = peer;
    end->conn.peer = mesh->roster->nodes[peer].label;
    if (end->arrived > 0)
        soon(&host->actor, wake_reader, end);
    return &end->conn;
}

static void connect_engine(struct host *host, uint32_t id, uint32_t reducer)
{
    const struct mesh *mesh = &host->context.member.mesh;
    const struct roster *roster = mesh->roster;
    struct mesh_lane *lane = &mesh->lanes[id];
    lane->reducer = reducer;
    lane->to_members = allocate(roster->machine_count * sizeof(struct conn *));
    for (uint32_t machine = 0; machine < roster->machine_count; machine++) {
        uint32_t member = roster_member(roster, id, machine);
        if (member != roster->self) {
            lane->to_members[machine] =
                take_end(host, &link_for(roster, id, machine, reducer)->server, id, member);
            continue;
        }
        struct conn_params params = {mesh_loop(mesh, id), mesh->faults, .self = host->name};
        struct error error;
        MUST(pipe_create(&params, &lane->to_servers[reducer], &lane->to_members[machine], &error));
    }
}

void network_connect(struct host *host)
{
    struct mesh *mesh = &host->context.member.mesh;
    const struct roster *roster = mesh->roster;
    mesh->lanes = allocate(roster_lane_count(roster) * sizeof *mesh->lanes);
    for (uint32_t id = 0; id < roster_lane_count(roster); id++) {
        if (!host->is_server)
            mesh->lanes[id].to_servers = allocate(roster->reducer_count * sizeof(struct conn *));
        for (uint32_t reducer = 0; reducer < roster->reducer_count; reducer++) {
            uint32_t server = roster_server(roster, id, reducer);
            if (server == roster->self)
                connect_engine(host, id, reducer);
            else if (!host->is_server)
                mesh->lanes[id].to_servers[reducer] = take_end(
                    host, &link_for(roster, id, roster->self, reducer)->member, id, server);
        }
    }
}

void network_break(void)
{
    struct link *link = last_used;
    if (!link || !link->server.host || !link->server.host->is_server)
        return;
    link->member.is_broken = link->server.is_broken = link->server.host->is_struck = true;
    struct end *first = one_in(2) ? &link->member : &link->server;
    after(job.settings.timeout, &first->host->actor, notice_silence, first);
    if (one_in(2))
        after(job.settings.timeout, &first->other->host->actor, notice_silence, first->other);
}
