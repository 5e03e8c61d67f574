#include "worker/lib/lane/lanes.h"

enum {
    PLACES = MAX_LANES * ORDER_COUNT + 1
};

static struct lane *lane_in(const struct lanes *lanes, int place)
{
    return place == PLACES - 1 ? lanes->vote
                               : lanes->data[place / ORDER_COUNT][place % ORDER_COUNT];
}

enum status lanes_open(struct lanes *lanes, const struct mesh *mesh, struct error *error)
{
    const struct roster *roster = mesh->roster;
    uint32_t local_rank = roster_own_local_rank(roster);
    if (!roster_has_lanes(roster))
        return STATUS_OK;

    for (uint32_t lane_index = 0; lane_index < roster->geometry.lanes_per_order; lane_index++) {
        struct lane **pair = lanes->data[lane_index];
        for (int order = 0; order < ORDER_COUNT; order++)
            TRY(lane_create(mesh, roster_data_lane(roster, local_rank, lane_index, order),
                            &pair[order], error));
        lane_share_window(pair[ORDER_CALL], pair[ORDER_PRIORITY]);
    }
    if (local_rank > 0)
        return STATUS_OK;
    return lane_create(mesh, roster_vote_lane(roster), &lanes->vote, error);
}

void lanes_close(struct lanes *lanes)
{
    for (int place = 0; place < PLACES; place++)
        lane_destroy(lane_in(lanes, place));
    engines_detach(&lanes->engines);
    *lanes = (struct lanes){0};
}

enum status lanes_connect(struct lanes *lanes, const struct mesh *mesh, struct error *error)
{
    TRY(engines_attach(&lanes->engines, mesh, error));
    for (int place = 0; place < PLACES; place++) {
        if (lane_in(lanes, place))
            TRY(lane_connect(lane_in(lanes, place), mesh, error));
    }
    return STATUS_OK;
}

/* The engines go last, since lanes borrow their results. */
void lanes_disconnect(struct lanes *lanes)
{
    for (int place = 0; place < PLACES; place++) {
        if (lane_in(lanes, place))
            lane_disconnect(lane_in(lanes, place));
    }
    engines_detach(&lanes->engines);
}
