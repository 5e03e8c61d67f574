#include "server/engine.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/pages.h"
#include "common/control/describe.h"
#include "common/net/verbs/fabric.h"
#include "common/sum/sum.h"

struct engine_params {
    struct loop *loop;
    struct conn **members; /* borrowed */
    uint32_t member_count;
    uint32_t epoch;
    uint64_t ring_bytes;
    uint64_t chunk_bytes;
    struct fault_sink faults;
    struct fabric *fabric; /* results are registered with it */
};

struct engine {
    struct engine_params params;
    struct task task;
    bool halted;
    bool summoned; /* for the chunk now awaited */

    /* Each member's copy of that chunk, or NULL. */
    const struct frame **frames;
    const void **payloads;

    /* A member sends a chunk only when it has every result more than `ring_bytes` older, so by the
     * time a result's place comes round again, everyone has it. */
    char *results;
    size_t result_bytes;
    size_t next_result;
};

static bool peek_all(struct engine *engine)
{
    bool all = true;
    for (uint32_t i = 0; i < engine->params.member_count; i++) {
        struct conn *member = engine->params.members[i];
        engine->frames[i] = member->ops->peek(member, &engine->payloads[i]);
        all = all && engine->frames[i];
    }
    return all;
}

static void summon_latecomers(struct engine *engine)
{
    const struct frame *asking = NULL;
    for (uint32_t i = 0; !engine->summoned && i < engine->params.member_count; i++) {
        if (engine->frames[i] && engine->frames[i]->flags & FRAME_SUMMON)
            asking = engine->frames[i];
    }
    if (!asking)
        return;

    struct frame summons = *asking;
    summons.type = FRAME_SUMMONS;
    summons.flags = 0;
    engine->summoned = true;
    for (uint32_t i = 0; i < engine->params.member_count; i++) {
        if (!engine->frames[i])
            engine->params.members[i]->ops->send(engine->params.members[i], &summons, NULL);
    }
}

static uint64_t element_count(const struct frame *frame)
{
    return wire_capacity(frame->description.wire, frame->dtype, frame->bytes);
}

static bool is_well_formed(const struct engine *engine, const struct frame *frame, uint32_t member)
{
    uint32_t count = engine->params.member_count;
    bool has_payload = frame->flags & FRAME_HAS_PAYLOAD;
    return frame->type == FRAME_CHUNK && frame->epoch == (uint8_t)engine->params.epoch &&
           frame->dtype < DTYPE_COUNT && frame->reduction < REDUCE_COUNT &&
           (frame->reduction != REDUCE_AND || frame->dtype == DTYPE_U8) && frame->divisor > 0 &&
           frame->bytes <= engine->params.chunk_bytes &&
           wire_suits(frame->description.wire, frame->dtype, frame->reduction) &&
           frame->bytes ==
               wire_bytes(frame->description.wire, frame->dtype, element_count(frame)) &&
           (frame->source == EVERYONE || frame->source < count) &&
           has_payload ==
               (frame->flags & FRAME_IS_SETTLED || party_includes(frame->source, member));
}

static bool copies_agree(const struct frame *one, const struct frame *other)
{
    const size_t from = offsetof(struct frame, dtype), to = offsetof(struct frame, landing);
    return memcmp((const char *)one + from, (const char *)other + from, to - from) == 0;
}

/* Once members have disagreed, their later chunks go to different servers. Only the server that
 * sees the same operation described in two ways knows the cause; the others just stop. */
static bool check_copies(const struct engine *engine)
{
    struct conn *const *members = engine->params.members;
    const struct frame *first = engine->frames[0];
    bool agree = true;
    for (uint32_t i = 0; i < engine->params.member_count; i++) {
        const struct frame *frame = engine->frames[i];
        if (!is_well_formed(engine, frame, i)) {
            FAULT(engine->params.faults, STATUS_PEER, "%s sent a malformed frame",
                  members[i]->peer);
            return false;
        }
        if (frame->sequence == first->sequence &&
            memcmp(&frame->description, &first->description, sizeof first->description) != 0) {
            struct error error;
            describe_mismatch(&error, first->sequence, members[i]->peer, &frame->description,
                              members[0]->peer, &first->description);
            fault_report(engine->params.faults, &error);
            return false;
        }
        if (frame->sequence == first->sequence && frame->key != first->key) {
            FAULT(engine->params.faults, STATUS_MISMATCH,
                  "ranks disagree about the use_count of the %s: %s gave another than %s",
                  describe(&first->description).text, members[i]->peer, members[0]->peer);
            return false;
        }
        agree = agree && copies_agree(frame, first);
    }
    return agree;
}

static const void *combine(struct engine *engine, const struct frame *frame)
{
    char *result = engine->results + engine->next_result;
    engine->next_result += round_up(frame->bytes, FRAME_ALIGNMENT);
    if (engine->next_result >= engine->params.ring_bytes)
        engine->next_result = 0;

    if (frame->bytes == 0)
        return result;
    for (uint32_t i = 0; i < engine->params.member_count; i++) {
        if (engine->frames[i]->flags & FRAME_IS_SETTLED)
            return memcpy(result, engine->payloads[i], frame->bytes);
    }
    if (frame->source != EVERYONE)
        return memcpy(result, engine->payloads[frame->source], frame->bytes);
    sum_run(&(struct sum_task){
        .output = result,
        .inputs = engine->payloads,
        .input_count = engine->params.member_count,
        .count = element_count(frame),
        .dtype = frame->dtype,
        .reduction = frame->reduction,
        .divisor = frame->divisor,
        .input_wire = frame->description.wire,
        .output_wire = frame->description.wire,
        .seed = frame_seed(frame, EVERYONE),
        .offset = frame->offset,
    });
    return result;
}

static void answer(struct engine *engine)
{
    struct frame frame = *engine->frames[0];
    const void *result = combine(engine, &frame);
    frame.type = FRAME_RESULT;
    for (uint32_t i = 0; i < engine->params.member_count; i++) {
        struct conn *member = engine->params.members[i];
        frame.flags = party_includes(frame.target, i) ? FRAME_HAS_PAYLOAD : 0;
        frame.landing = engine->frames[i]->landing;
        member->ops->consume(member);
        member->ops->send(member, &frame, result);
    }
    engine->summoned = false;
    if (frame_is_brief(&frame))
        loop_linger(engine->params.loop);
}

static void progress(struct task *task)
{
    struct engine *engine = CONTAINER_OF(task, struct engine, task);
    while (!engine->halted) {
        if (!peek_all(engine)) {
            summon_latecomers(engine);
            return;
        }
        engine->halted = !check_copies(engine);
        if (!engine->halted)
            answer(engine);
    }
}

static void engine_destroy(struct engine *engine)
{
    loop_cancel(engine->params.loop, &engine->task);
    free(engine->frames);
    free(engine->payloads);
    fabric_withdraw(engine->params.fabric, engine->results);
    pages_unmap(engine->results, engine->result_bytes);
    free(engine);
}

static enum status engine_create(const struct engine_params *params, struct engine **created,
                                 struct error *error)
{
    struct engine *engine = malloc(sizeof *engine);
    if (!engine)
        return FAIL_MEMORY(error, "a summing engine");
    size_t result_bytes = round_up(params->ring_bytes + params->chunk_bytes, FRAME_ALIGNMENT);
    *engine = (struct engine){
        .params = *params,
        .task.run = progress,
        .frames = calloc(params->member_count, sizeof *engine->frames),
        .payloads = calloc(params->member_count, sizeof *engine->payloads),
        .results = pages_map(result_bytes),
        .result_bytes = result_bytes,
    };
    enum status status = engine->frames && engine->payloads && engine->results
                             ? fabric_register(params->fabric, engine->results, result_bytes, error)
                             : FAIL_MEMORY(error, "a summing engine");
    if (status != STATUS_OK) {
        engine_destroy(engine);
        return status;
    }
    for (uint32_t i = 0; i < params->member_count; i++)
        params->members[i]->reader = &engine->task;
    *created = engine;
    return STATUS_OK;
}

enum status engines_attach(struct engines *engines, const struct mesh *mesh, struct error *error)
{
    const struct roster *roster = mesh->roster;
    *engines = (struct engines){calloc(roster_lane_count(roster) + 1, sizeof *engines->items), 0};
    if (!engines->items)
        return FAIL_MEMORY(error, "summing engines");
    for (uint32_t id = 0; id < roster_lane_count(roster); id++) {
        const struct mesh_lane *lane = &mesh->lanes[id];
        if (!lane->to_members)
            continue;
        struct engine_params params = {
            .loop = mesh_loop(mesh, id),
            .members = lane->to_members,
            .member_count = roster->machine_count,
            .epoch = roster->epoch,
            .ring_bytes = roster_ring_bytes(roster, id, lane->reducer),
            .chunk_bytes = roster_lane_chunk(roster, id),
            .faults = mesh->faults,
            .fabric = mesh->fabric,
        };
        TRY(engine_create(&params, &engines->items[engines->count], error));
        engines->count++;
    }
    return STATUS_OK;
}

void engines_detach(struct engines *engines)
{
    for (uint32_t i = 0; i < engines->count; i++)
        engine_destroy(engines->items[i]);
    free(engines->items);
    *engines = (struct engines){0};
}
