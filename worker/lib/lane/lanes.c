#include "worker/lib/lane/lanes.h"

#include <stdlib.h>

static enum status open_lane(struct lane_place *place, const struct group_info *group, uint32_t id,
                             struct window_share *share, struct error *error)
{
    const struct mesh *mesh = &group->runtime->member->mesh;
    struct loop *loop =
        group_is_job(group) ? mesh_loop(mesh, roster_lane_thread(group->roster, id)) : group->loop;
    place->id = id;
    return lane_create(&(struct lane_params){group->roster, id, loop, group->faults, share},
                       &place->lane, error);
}

enum status lanes_open(struct lanes *lanes, const struct group_info *group, struct error *error)
{
    const struct roster *roster = group->roster;
    uint32_t local_rank = roster_own_local_rank(roster);
    if (!roster_has_lanes(roster))
        return STATUS_OK;
    for (uint32_t index = 0; index < roster->geometry.lanes_per_order; index++) {
        for (int order = 0; order < ORDER_COUNT; order++)
            TRY(open_lane(&lanes->places[index * ORDER_COUNT + order], group,
                          roster_data_lane(roster, local_rank, index, order),
                          &group->runtime->windows[index], error));
    }
    if (local_rank > 0)
        return STATUS_OK;
    return open_lane(&lanes->places[VOTE_PLACE], group, roster_vote_lane(roster), NULL, error);
}

void lanes_close(struct lanes *lanes)
{
    for (size_t i = 0; i < COUNT_OF(lanes->places); i++)
        lane_destroy(lanes->places[i].lane);
    *lanes = (struct lanes){0};
}

/* Servers spread a group's lanes over their threads as they do the job's own. */
static enum status open_streams(struct lane_place *place, const struct group_info *group,
                                const struct roster *roster, struct error *error)
{
    struct mesh *mesh = &group->runtime->member->mesh;
    uint32_t thread =
        roster->nodes[roster_member(roster, place->id, 0)].index % mesh->roster->local_size;
    struct stream_header header = {
        .group = group->id,
        .lane = (uint16_t)place->id,
        .member = (uint16_t)roster_own_machine(roster),
        .member_count = roster->machine_count,
        .chunk_bytes = (uint32_t)roster_lane_chunk(roster, place->id),
    };
    if (!(place->streams = calloc(roster->reducer_count, sizeof(struct conn *))))
        return FAIL_MEMORY(error, "a group's connections");
    for (uint32_t reducer = 0; reducer < roster->reducer_count; reducer++) {
        uint32_t server = roster->nodes[roster_server(roster, place->id, reducer)].index;
        header.ring_bytes = roster_ring_bytes(roster, place->id, reducer);
        TRY(mesh_open_stream(mesh, server, thread, &header, &place->streams[reducer], error));
    }
    return STATUS_OK;
}

enum status lanes_connect(struct lanes *lanes, const struct group_info *group,
                          const struct roster *roster, struct error *error)
{
    const struct mesh *mesh = &group->runtime->member->mesh;
    lanes->stream_count = roster->reducer_count;
    for (struct lane_place *place = lanes->places; place <= &lanes->places[VOTE_PLACE]; place++) {
        if (!place->lane)
            continue;
        if (!group_is_job(group))
            TRY(open_streams(place, group, roster, error));
        TRY(lane_connect(place->lane, roster,
                         group_is_job(group) ? mesh->lanes[place->id].to_servers : place->streams,
                         roster_lane_thread(roster, place->id) + group->id, error));
    }
    return STATUS_OK;
}

void lanes_disconnect(struct lanes *lanes)
{
    for (struct lane_place *place = lanes->places; place <= &lanes->places[VOTE_PLACE]; place++) {
        if (place->lane)
            lane_disconnect(place->lane);
        for (uint32_t i = 0; place->streams && i < lanes->stream_count && place->streams[i]; i++)
            place->streams[i]->ops->destroy(place->streams[i]);
        free(place->streams);
        place->streams = NULL;
    }
}

void lanes_abandon(struct lanes *lanes)
{
    for (size_t i = 0; i < COUNT_OF(lanes->places); i++) {
        if (lanes->places[i].lane)
            lane_abandon(lanes->places[i].lane);
    }
}

bool lanes_are_quiet(const struct lanes *lanes)
{
    for (size_t i = 0; i < COUNT_OF(lanes->places); i++) {
        if (lanes->places[i].lane && !lane_is_quiet(lanes->places[i].lane))
            return false;
    }
    return true;
}
