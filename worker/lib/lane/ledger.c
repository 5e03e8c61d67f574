#include "worker/lib/lane/ledger.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/pages.h"
#include "common/sum/sum.h"

enum {
    MIN_OPEN_CHUNKS = 512
};

static uint64_t keep_room(const struct ledger *ledger)
{
    return ledger->keep_bytes + ledger->chunk_bytes;
}

/* Pages are mapped when touched, so the keep costs nothing until it is used. */
enum status ledger_open(struct ledger *ledger, uint32_t member, uint64_t window_bytes,
                        uint64_t chunk_bytes, struct error *error)
{
    *ledger = (struct ledger){
        .member = member,
        .chunk_bytes = chunk_bytes,
        .uncut_end = &ledger->uncut,
        .capacity = 2 * max_u64(2 * window_bytes / chunk_bytes, MIN_OPEN_CHUNKS),
        .keep_bytes = 2 * max_u64(window_bytes, frame_span(chunk_bytes)),
    };
    ledger->chunks = calloc(ledger->capacity, sizeof *ledger->chunks);
    ledger->keep = pages_map(keep_room(ledger));
    return ledger->chunks && ledger->keep ? STATUS_OK : FAIL_MEMORY(error, "a lane");
}

void ledger_close(struct ledger *ledger)
{
    free(ledger->chunks);
    pages_unmap(ledger->keep, keep_room(ledger));
}

void ledger_append(struct ledger *ledger, struct segment *segment)
{
    segment->next = NULL;
    segment->cut_count = 0;
    *ledger->uncut_end = segment;
    ledger->uncut_end = &segment->next;
}

/* The elements of the segment's next chunk, and their bytes on the wire. */
static uint32_t next_count(const struct ledger *ledger, const struct segment *segment)
{
    uint64_t most = wire_capacity(segment->description.wire, segment->dtype, ledger->chunk_bytes);
    return (uint32_t)min_u64(segment->count - segment->cut_count, most);
}

static uint32_t next_bytes(const struct ledger *ledger, const struct segment *segment)
{
    return (uint32_t)wire_bytes(segment->description.wire, segment->dtype,
                                next_count(ledger, segment));
}

uint64_t ledger_span(const struct ledger *ledger, uint64_t position)
{
    if (position < ledger->next)
        return frame_span(ledger_at(ledger, position)->frame.bytes);
    return ledger->uncut ? frame_span(next_bytes(ledger, ledger->uncut)) : 0;
}

static struct frame next_frame(const struct ledger *ledger, const struct segment *segment)
{
    bool contributes = party_includes(segment->source, ledger->member);
    return (struct frame){
        .type = FRAME_CHUNK,
        .flags = (contributes ? FRAME_HAS_PAYLOAD : 0) | (segment->summon ? FRAME_SUMMON : 0),
        .dtype = segment->dtype,
        .reduction = segment->reduction,
        .position = (uint32_t)ledger->next,
        .key = segment->key,
        .sequence = segment->sequence,
        .description = segment->description,
        .offset = segment->offset + segment->cut_count,
        .bytes = next_bytes(ledger, segment),
        .divisor = segment->divisor,
        .source = segment->source,
        .target = segment->target,
    };
}

static struct sum_task recoding(const struct chunk *chunk, void *output)
{
    return (struct sum_task){
        .output = output,
        .inputs = &chunk->payload,
        .input_count = 1,
        .count = chunk->count,
        .dtype = DTYPE_F32,
        .offset = chunk->frame.offset,
    };
}

static void encode(struct chunk *chunk, uint32_t member)
{
    struct sum_task task = recoding(chunk, chunk->keep);
    task.output_wire = chunk->frame.description.wire;
    task.seed = frame_seed(&chunk->frame, member);
    sum_run(&task);
    chunk->payload = chunk->keep;
}

static void decode(const struct chunk *chunk)
{
    struct sum_task task = recoding(chunk, chunk->output);
    task.input_wire = chunk->frame.description.wire;
    sum_run(&task);
}

void ledger_cut(struct ledger *ledger)
{
    struct segment *segment = ledger->uncut;
    struct frame frame = next_frame(ledger, segment);
    bool receives = frame.bytes > 0 && party_includes(frame.target, ledger->member);
    uint32_t count = next_count(ledger, segment);
    uint64_t skipped = segment->cut_count * dtype_size(segment->dtype);
    segment->cut_count += count;
    bool is_last = segment->cut_count == segment->count;
    struct chunk *chunk = ledger_at(ledger, ledger->next++);
    *chunk = (struct chunk){
        .frame = frame,
        .payload = frame_payload_bytes(&frame) ? segment->input + skipped : NULL,
        .output = receives ? segment->output + skipped : NULL,
        .ends = is_last ? segment : NULL,
        .keep = ledger->keep + ledger->keep_next,
        .count = count,
    };
    if (chunk->payload && chunk_is_coded(chunk))
        encode(chunk, ledger->member);
    ledger->keep_next += frame.bytes;
    if (ledger->keep_next >= ledger->keep_bytes)
        ledger->keep_next = 0;
    if (is_last && !(ledger->uncut = segment->next))
        ledger->uncut_end = &ledger->uncut;
}

static void keep_payload(struct chunk *chunk)
{
    if (chunk->payload && chunk->payload != chunk->keep)
        chunk->payload = memcpy(chunk->keep, chunk->payload, chunk->frame.bytes);
}

void ledger_answer(struct chunk *chunk, const void *result)
{
    chunk->answered = true;
    if (!chunk->output) {
        keep_payload(chunk);
        return;
    }
    chunk->payload = result;
    if (chunk_is_coded(chunk))
        decode(chunk);
    else if (result != chunk->output)
        memcpy(chunk->output, result, chunk->frame.bytes);
    chunk->frame.flags |= FRAME_HAS_PAYLOAD | FRAME_IS_SETTLED;
}

void ledger_settle(struct ledger *ledger)
{
    while (ledger->oldest < ledger->next && ledger_at(ledger, ledger->oldest)->answered) {
        struct segment *ended = ledger_at(ledger, ledger->oldest++)->ends;
        if (ended)
            ended->done(ended);
    }
}

uint64_t ledger_secure(struct ledger *ledger)
{
    uint64_t first = ledger->next;
    for (uint64_t span = 0; first > 0 && ledger->next - first < ledger->capacity; first--) {
        span += ledger_span(ledger, first - 1);
        if (span > ledger->keep_bytes)
            break;
        if (ledger_at(ledger, first - 1)->answered)
            keep_payload(ledger_at(ledger, first - 1));
    }
    return first;
}
