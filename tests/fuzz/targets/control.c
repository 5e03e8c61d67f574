/* Control messages. Two bytes give the job's machines and servers. Each message then has a byte for
 * its sender, one for the time since the last, and its length. A roster is read as a node would
 * read it, and all else goes to the scheduler. */
#include <stdlib.h>

#include "common/control/roster.h"
#include "proto/frame.h"
#include "scheduler/scheduler.h"
#include "tests/fuzz/rig/fuzz.h"

/* All that a node derives from a roster before it sets memory aside. */
static void check_lanes(const struct roster *roster)
{
    for (uint32_t lane = 0; lane < roster_lane_count(roster); lane++) {
        REQUIRE(roster_member(roster, lane, roster->machine_count - 1) < roster->node_count);
        REQUIRE(wire_capacity(WIRE_INT8, DTYPE_F32, roster_lane_chunk(roster, lane)) > 0);
        for (uint32_t reducer = 0; reducer < roster->reducer_count; reducer++) {
            REQUIRE(roster_server(roster, lane, reducer) < roster->node_count);
            REQUIRE(roster_ring_bytes(roster, lane, reducer) <= 4 * GIB);
        }
    }
    REQUIRE(!roster_has_lanes(roster) ||
            (roster->total_weight > 0 && roster_lead(roster, 0) < roster->reducer_count));
}

static bool read_roster(const Gs__Roster *message, uint64_t token)
{
    struct roster *roster = NULL;
    struct error error;
    bool is_sound = accepted(roster_read(message, token, &roster, &error), &error);
    if (is_sound)
        check_lanes(roster);
    roster_free(roster);
    return is_sound;
}

/* Whatever the scheduler was told, nodes can read what it says. */
static bool check_answer(void *owner, uint64_t token, struct packed packed)
{
    (void)owner;
    Gs__Envelope *envelope = gs__envelope__unpack(NULL, packed.size, packed.bytes);
    REQUIRE(envelope);
    REQUIRE(envelope->body_case != GS__ENVELOPE__BODY_ROSTER ||
            read_roster(envelope->roster, token));
    message_free(envelope);
    return token % 8 != 0; /* so that some nodes seem to have no connection */
}

static bool deliver(struct scheduler *scheduler, uint64_t token, struct input message, double now)
{
    Gs__Envelope *envelope = gs__envelope__unpack(NULL, message.size, message.bytes);
    if (!envelope)
        return false;
    if (envelope->body_case == GS__ENVELOPE__BODY_ROSTER) {
        bool is_sound = read_roster(envelope->roster, token);
        message_free(envelope);
        return is_sound;
    }
    if (envelope->body_case == GS__ENVELOPE__BODY_JOIN)
        envelope->join->protocol += PROTOCOL_VERSION; /* so that seeds outlast a version */
    if (envelope->body_case == GS__ENVELOPE__BODY_JOIN && envelope->join->node)
        envelope->join->node->id = token;
    scheduler_receive(scheduler, token, envelope, now);
    return true;
}

/* True if the job has ended well. */
bool fuzz(struct input input)
{
    log_configure(LOG_FATAL, false);
    struct settings settings = {.restart_count = 0, .timeout = 5, .join_timeout = 40};
    settings.machine_count = 1 + take_byte(&input) % 4;
    settings.server_count = take_byte(&input) % 4;
    settings.secret.size = settings.machine_count > 1; /* which lets further servers join */
    settings.force_distributed = settings.server_count > 0;

    double now = 0;
    struct scheduler *scheduler;
    struct error error;
    REQUIRE(scheduler_create(&settings, (struct outbox){check_answer, NULL}, now, &scheduler,
                             &error) == STATUS_OK);
    bool all_taken = true;
    while (input.size > 0) {
        uint64_t token = take_byte(&input);
        now += take_byte(&input) / 64.0;
        scheduler_tick(scheduler, now);
        all_taken &= deliver(scheduler, token, take_bytes(&input, take_byte(&input)), now);
    }
    bool ended_well = scheduler_finished(scheduler, now + 60, &error) && error.status == STATUS_OK;
    scheduler_destroy(scheduler);
    return all_taken && ended_well;
}
