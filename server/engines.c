#include "server/engines.h"

#include <search.h>
#include <stdlib.h>

#include "common/net/verbs/fabric.h"
#include "server/engine.h"

struct group_lane {
    struct stream_header header; /* first, so that a header can stand for a lane in a search */
    struct loop *loop;
    struct engine *engine; /* from the last stream's opening to the first one's closing */
    uint32_t open_count;
    struct conn *members[];
};

static int compare_lanes(const void *one, const void *other)
{
    return memcmp(one, other, offsetof(struct stream_header, member));
}

static void free_lane(void *item)
{
    struct group_lane *lane = item;
    engine_destroy(lane->engine);
    free(lane);
}

static bool is_sound(const struct roster *roster, const struct stream_header *header)
{
    uint64_t most = roster->geometry.window_bytes + 4 * frame_span(MAX_CHUNK_BYTES);
    return header->member < header->member_count && header->member_count <= MAX_MACHINES &&
           header->chunk_bytes <= MAX_CHUNK_BYTES && header->ring_bytes <= most;
}

static struct group_lane *find_or_add(struct engines *engines, const struct stream_header *header,
                                      struct loop *loop)
{
    struct group_lane *lane =
        calloc(1, sizeof *lane + header->member_count * sizeof(struct conn *));
    if (!lane)
        return NULL;
    lane->header = *header;
    lane->loop = loop;
    pthread_mutex_lock(&engines->mutex);
    struct group_lane **node = tsearch(lane, &engines->of_groups, compare_lanes);
    struct group_lane *found = node ? *node : NULL;
    pthread_mutex_unlock(&engines->mutex);
    if (found != lane)
        free(lane);
    return found;
}

static struct engine_params params_on(const struct mesh *mesh, struct loop *loop,
                                      struct conn **members)
{
    const struct roster *roster = mesh->roster;
    uint32_t place =
        roster->self < roster_worker_count(roster) ? roster_own_machine(roster) : roster->self;
    return (struct engine_params){loop,
                                  members,
                                  .first_member = place + 1,
                                  .epoch = roster->epoch,
                                  .faults = mesh->faults,
                                  .fabric = mesh->fabric};
}

static enum status start_group_engine(const struct mesh *mesh, struct group_lane *lane,
                                      struct error *error)
{
    struct engine_params params = params_on(mesh, lane->loop, lane->members);
    params.member_count = lane->header.member_count;
    params.group = lane->header.group;
    params.ring_bytes = lane->header.ring_bytes;
    params.chunk_bytes = lane->header.chunk_bytes;
    return engine_create(&params, &lane->engine, error);
}

static bool has_place(const struct group_lane *lane, const struct stream_header *header,
                      const struct loop *loop)
{
    struct stream_header expected = lane->header;
    expected.member = header->member;
    return lane->loop == loop && memcmp(&expected, header, sizeof expected) == 0 &&
           !lane->members[header->member];
}

static bool stream_opened(void *owner, const struct stream_header *header, struct conn *stream,
                          struct loop *loop)
{
    struct engines *engines = owner;
    const struct mesh *mesh = engines->mesh;
    struct error error;
    if (!is_sound(mesh->roster, header))
        return false;
    struct group_lane *lane = find_or_add(engines, header, loop);
    if (lane && !has_place(lane, header, loop))
        return false;
    enum status status = lane ? STATUS_OK : FAIL_MEMORY(&error, "a summing engine");
    if (lane) {
        lane->members[header->member] = stream;
        if (++lane->open_count == header->member_count)
            status = start_group_engine(mesh, lane, &error);
    }
    if (status != STATUS_OK) {
        error_prefix(&error, "%s failed: ", roster_own_label(mesh->roster));
        fault_report(mesh->faults, &error);
    }
    return status == STATUS_OK;
}

/* A member closes its streams only when every member has all its results. */
static void stream_closed(void *owner, const struct stream_header *header)
{
    struct engines *engines = owner;
    pthread_mutex_lock(&engines->mutex);
    struct group_lane *lane =
        *(struct group_lane **)tfind(header, &engines->of_groups, compare_lanes);
    bool is_last = --lane->open_count == 0;
    if (is_last)
        tdelete(lane, &engines->of_groups, compare_lanes);
    pthread_mutex_unlock(&engines->mutex);
    engine_destroy(lane->engine);
    lane->engine = NULL;
    lane->members[header->member] = NULL;
    if (is_last)
        free(lane);
}

struct stream_acceptor engines_init(struct engines *engines, const struct mesh *mesh)
{
    *engines = (struct engines){mesh, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return (struct stream_acceptor){stream_opened, stream_closed, engines};
}

enum status engines_attach(struct engines *engines, struct error *error)
{
    const struct mesh *mesh = engines->mesh;
    const struct roster *roster = mesh->roster;
    if (!(engines->of_job = calloc(roster_lane_count(roster) + 1, sizeof *engines->of_job)))
        return FAIL_MEMORY(error, "summing engines");
    engines->lane_count = roster_lane_count(roster);
    for (uint32_t id = 0; id < engines->lane_count; id++) {
        const struct mesh_lane *lane = &mesh->lanes[id];
        if (!lane->to_members)
            continue;
        struct engine_params params =
            params_on(mesh, mesh_loop(mesh, roster_lane_thread(roster, id)), lane->to_members);
        params.port = fabric_port(mesh->fabric, roster_lane_thread(roster, id));
        params.member_count = roster->machine_count;
        params.ring_bytes = roster_ring_bytes(roster, id, lane->reducer);
        params.chunk_bytes = roster_lane_chunk(roster, id);
        TRY(engine_create(&params, &engines->of_job[id], error));
    }
    return STATUS_OK;
}

void engines_detach(struct engines *engines)
{
    for (uint32_t id = 0; id < engines->lane_count; id++)
        engine_destroy(engines->of_job[id]);
    free(engines->of_job);
    tdestroy(engines->of_groups, free_lane);
    engines_init(engines, engines->mesh);
}
