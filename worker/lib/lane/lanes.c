#include "worker/lib/lane/lanes.h"

enum status lanes_attach(struct lanes *lanes, const struct mesh *mesh, struct error *error)
{
    const struct roster *roster = mesh->roster;
    uint32_t local_rank = roster_own_local_rank(roster);
    if (!roster_has_lanes(roster))
        return STATUS_OK;

    for (uint32_t stripe = 0; stripe < roster->geometry.stripes; stripe++) {
        struct lane **pair = lanes->data[stripe];
        for (int order = 0; order < ORDER_COUNT; order++)
            TRY(lane_create(mesh, roster_data_lane(roster, local_rank, stripe, order), &pair[order],
                            error));
        lane_share_window(pair[ORDER_CALL], pair[ORDER_PRIORITY]);
    }
    if (local_rank == 0)
        TRY(lane_create(mesh, roster_vote_lane(roster), &lanes->vote, error));
    return engines_attach(&lanes->engines, mesh, error);
}

void lanes_detach(struct lanes *lanes)
{
    for (int stripe = 0; stripe < MAX_LANES; stripe++) {
        for (int order = 0; order < ORDER_COUNT; order++)
            lane_destroy(lanes->data[stripe][order]);
    }
    lane_destroy(lanes->vote);
    engines_detach(&lanes->engines);
    *lanes = (struct lanes){0};
}
