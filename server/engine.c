#include "server/engine.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/pages.h"
#include "common/control/describe.h"
#include "common/net/verbs/fabric.h"
#include "common/sum/sum.h"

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
    char *ciphertexts; /* of the same, in the same places; untouched unless a member encrypts */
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

/* The part of a header in which members' copies may differ. */
static bool suits_member(const struct frame *frame, uint32_t member)
{
    bool has_payload = frame->flags & FRAME_HAS_PAYLOAD;
    return frame->type == FRAME_CHUNK && has_payload == (frame->flags & FRAME_IS_SETTLED ||
                                                         party_includes(frame->source, member));
}

static bool is_well_formed(const struct engine *engine, const struct frame *frame, uint32_t member)
{
    uint32_t count = engine->params.member_count;
    return suits_member(frame, member) && frame->epoch == (uint8_t)engine->params.epoch &&
           frame->dtype < DTYPE_COUNT && reduction_suits(frame->reduction, frame->dtype) &&
           frame->divisor > 0 && frame->bytes <= engine->params.chunk_bytes &&
           wire_suits(frame->description.wire, frame->dtype, frame->reduction) &&
           frame->bytes ==
               wire_bytes(frame->description.wire, frame->dtype, element_count(frame)) &&
           (frame->source == EVERYONE || frame->source < count);
}

static bool copies_agree(const struct frame *one, const struct frame *other)
{
    const size_t from = offsetof(struct frame, dtype), to = offsetof(struct frame, landing);
    return memcmp((const char *)one + from, (const char *)other + from, to - from) == 0;
}

static enum status check_copy(const struct engine *engine, uint32_t member, struct error *error)
{
    const struct frame *frame = engine->frames[member], *first = engine->frames[0];
    const char *sender = engine->params.members[member]->peer,
               *other = engine->params.members[0]->peer;
    if (!is_well_formed(engine, frame, member))
        return FAIL(error, STATUS_PEER, "%s sent a malformed frame", sender);
    if (frame->sequence != first->sequence)
        return STATUS_OK;
    if (memcmp(&frame->description, &first->description, sizeof first->description) != 0) {
        describe_mismatch(error, first->sequence, sender, &frame->description, other,
                          &first->description);
        return error->status;
    }
    if (frame->key != first->key)
        return FAIL(error, STATUS_MISMATCH,
                    "ranks disagree about the use_count of the %s: %s gave another than %s",
                    describe(&first->description).text, sender, other);
    return STATUS_OK;
}

/* Once members have disagreed, their later chunks go to different servers. Only the server that
 * sees the same operation described in two ways knows the cause; the others just stop. */
static bool check_copies(const struct engine *engine)
{
    bool agree = true;
    for (uint32_t i = 0; i < engine->params.member_count; i++) {
        struct error error;
        bool is_same = copies_agree(engine->frames[i], engine->frames[0]);
        if (i > 0 && is_same && suits_member(engine->frames[i], i))
            continue;
        if (check_copy(engine, i, &error) != STATUS_OK) {
            error.group = engine->params.group;
            fault_report(engine->params.faults, &error);
            return false;
        }
        agree = agree && is_same;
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
    struct ciphertext shared = {.bytes = engine->ciphertexts + engine->next_result};
    const void *result = combine(engine, &frame);
    uint8_t pairing = FRAME_PAIRING;
    for (uint32_t i = 0; i < engine->params.member_count; i++)
        pairing &= engine->frames[i]->flags;
    frame.type = FRAME_RESULT;
    for (uint32_t turn = 0; turn < engine->params.member_count; turn++) {
        uint32_t i = (engine->params.first_member + turn) % engine->params.member_count;
        struct conn *member = engine->params.members[i];
        frame.flags = pairing | (frame_returns_to(&frame, i) ? FRAME_HAS_PAYLOAD : 0);
        frame.landing = engine->frames[i]->landing;
        member->ops->consume(member);
        conn_send_shared(member, &frame, result, &shared);
    }
    engine->summoned = false;
    if (description_is_brief(&frame.description))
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

void engine_destroy(struct engine *engine)
{
    if (!engine)
        return;
    for (uint32_t i = 0; i < engine->params.member_count; i++)
        engine->params.members[i]->reader = NULL;
    loop_cancel(engine->params.loop, &engine->task);
    free(engine->frames);
    free(engine->payloads);
    fabric_withdraw(engine->params.fabric, engine->results);
    pages_unmap(engine->results, engine->result_bytes);
    pages_unmap(engine->ciphertexts, engine->result_bytes);
    free(engine);
}

enum status engine_create(const struct engine_params *params, struct engine **created,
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
        .results = pages_map_dense(result_bytes),
        .ciphertexts = pages_map_dense(result_bytes),
        .result_bytes = result_bytes,
    };
    if (params->port && engine->results)
        pages_prefer_node(engine->results, result_bytes, params->port->numa_node);
    enum status status =
        engine->frames && engine->payloads && engine->results && engine->ciphertexts
            ? fabric_register(params->fabric, engine->results, result_bytes, error)
            : FAIL_MEMORY(error, "a summing engine");
    if (status != STATUS_OK) {
        engine_destroy(engine);
        return status;
    }
    for (uint32_t i = 0; i < params->member_count; i++)
        params->members[i]->reader = &engine->task;
    loop_post(params->loop, &engine->task);
    *created = engine;
    return STATUS_OK;
}
