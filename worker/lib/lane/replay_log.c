#include "worker/lib/lane/replay_log.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/pages.h"
#include "common/sum/sum.h"

enum {
    MIN_OPEN_CHUNKS = 512
};

static uint64_t keep_room(const struct replay_log *log)
{
    return log->keep_bytes + log->chunk_bytes;
}

/* Pages are mapped when touched, so the keep costs nothing until it is used. */
enum status replay_log_open(struct replay_log *log, uint32_t member, uint64_t window_bytes,
                            uint64_t chunk_bytes, struct error *error)
{
    *log = (struct replay_log){
        .member = member,
        .window_bytes = window_bytes,
        .chunk_bytes = chunk_bytes,
        .uncut_end = &log->uncut,
        .capacity = 2 * max_u64(2 * window_bytes / chunk_bytes, MIN_OPEN_CHUNKS),
        .keep_bytes = 2 * max_u64(window_bytes, frame_span(chunk_bytes)),
    };
    log->chunks = calloc(log->capacity, sizeof *log->chunks);
    log->keep = pages_map(keep_room(log));
    return log->chunks && log->keep ? STATUS_OK : FAIL_MEMORY(error, "a lane");
}

void replay_log_close(struct replay_log *log)
{
    free(log->chunks);
    pages_unmap(log->keep, keep_room(log));
}

void replay_log_append(struct replay_log *log, struct segment *segment)
{
    segment->next = NULL;
    segment->cut_count = 0;
    segment->has_opened = false;
    *log->uncut_end = segment;
    log->uncut_end = &segment->next;
}

struct deal replay_log_deal(const struct replay_log *log, uint64_t position)
{
    if (position < log->next)
        return replay_log_at(log, position)->deal;
    const struct segment *segment = log->uncut;
    return segment->opens && !segment->has_opened ? (struct deal){.kind = DEAL_OPENING}
                                                  : segment->deal;
}

/* The elements of the next chunk. An opening has none that are meant for other servers. */
static uint32_t next_count(const struct replay_log *log, uint64_t most_bytes)
{
    const struct segment *segment = log->uncut;
    if (replay_log_deal(log, log->next).kind == DEAL_OPENING && segment->deal.kind != DEAL_LEAD)
        return 0;
    uint64_t most = wire_capacity(segment->description.wire, segment->dtype, most_bytes);
    return (uint32_t)min_u64(segment->count - segment->cut_count, most);
}

static uint32_t bytes_of(const struct segment *segment, uint32_t count)
{
    return (uint32_t)wire_bytes(segment->description.wire, segment->dtype, count);
}

uint64_t replay_log_span(const struct replay_log *log, uint64_t position, uint64_t most_bytes)
{
    return frame_span(position < log->next ? replay_log_at(log, position)->frame.bytes
                                           : bytes_of(log->uncut, next_count(log, most_bytes)));
}

static struct frame next_frame(const struct replay_log *log, uint32_t count)
{
    const struct segment *segment = log->uncut;
    bool contributes = party_includes(segment->source, log->member);
    return (struct frame){
        .type = FRAME_CHUNK,
        .flags = (contributes ? FRAME_HAS_PAYLOAD : 0) | (segment->summon ? FRAME_SUMMON : 0) |
                 segment->pairing,
        .dtype = segment->dtype,
        .reduction = segment->reduction,
        .position = (uint32_t)log->next,
        .key = segment->key,
        .sequence = segment->sequence,
        .description = segment->description,
        .offset = segment->offset + segment->cut_count,
        .bytes = bytes_of(segment, count),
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

void replay_log_cut(struct replay_log *log, uint64_t most_bytes)
{
    struct segment *segment = log->uncut;
    uint32_t count = next_count(log, most_bytes);
    struct frame frame = next_frame(log, count);
    bool receives = frame.bytes > 0 && party_includes(frame.target, log->member);
    uint64_t skipped = wire_bytes(segment->buffer_wire, segment->dtype, segment->cut_count);
    uint64_t later = segment->count - segment->cut_count - count + segment->later_count;
    struct chunk *chunk = replay_log_at(log, log->next);
    *chunk = (struct chunk){
        .frame = frame,
        .payload = frame_payload_bytes(&frame) ? segment->input + skipped : NULL,
        .output = receives ? segment->output + skipped : NULL,
        .segment = segment,
        .deal = replay_log_deal(log, log->next),
        .is_last = segment->cut_count + count == segment->count,
        .keep = log->keep + log->keep_next,
        .count = count,
        .is_recoded = segment->buffer_wire != segment->description.wire,
        .is_early = wire_bytes(frame.description.wire, frame.dtype, later) >= log->window_bytes,
    };
    if (receives && !frame_returns_to(&frame, log->member)) {
        chunk->own_output = chunk->output;
        chunk->output = NULL;
    }
    if (chunk->payload && chunk->is_recoded)
        encode(chunk, log->member);
    segment->cut_count += count;
    segment->has_opened = true;
    log->next++;
    log->keep_next += frame.bytes;
    if (log->keep_next >= log->keep_bytes)
        log->keep_next = 0;
    if (chunk->is_last && !(log->uncut = segment->next))
        log->uncut_end = &log->uncut;
}

void replay_log_uncut(struct replay_log *log, uint64_t position)
{
    while (log->next > position) {
        const struct chunk *chunk = replay_log_at(log, --log->next);
        struct segment *segment = chunk->segment;
        segment->cut_count -= chunk->count;
        segment->has_opened = chunk->deal.kind != DEAL_OPENING;
        log->keep_next = (uint64_t)(chunk->keep - log->keep);
        if (!chunk->is_last)
            continue;
        if (!(segment->next = log->uncut))
            log->uncut_end = &segment->next;
        log->uncut = segment;
    }
}

static void keep_payload(struct chunk *chunk)
{
    if (chunk->payload && chunk->payload != chunk->keep)
        chunk->payload = memcpy(chunk->keep, chunk->payload, chunk->frame.bytes);
}

void replay_log_answer(struct replay_log *log, uint64_t position, uint8_t flags, const void *result)
{
    struct chunk *chunk = replay_log_at(log, position);
    log->answered_end = max_u64(log->answered_end, position + 1);
    chunk->segment->pairing &= flags;
    chunk->answered = true;
    if (chunk->own_output && chunk->payload && chunk->own_output != chunk->payload)
        memcpy(chunk->own_output, chunk->payload, chunk->frame.bytes);
    if (!chunk->output) {
        keep_payload(chunk);
        return;
    }
    chunk->payload = result;
    if (chunk->is_recoded)
        decode(chunk);
    else if (result != chunk->output)
        memcpy(chunk->output, result, chunk->frame.bytes);
    chunk->frame.flags |= FRAME_HAS_PAYLOAD | FRAME_IS_SETTLED;
}

void replay_log_settle(struct replay_log *log)
{
    while (log->oldest < log->next && replay_log_at(log, log->oldest)->answered) {
        const struct chunk *chunk = replay_log_at(log, log->oldest++);
        if (chunk->is_last)
            chunk->segment->done(chunk->segment);
    }
}

void replay_log_secure(struct replay_log *log)
{
    uint64_t first = log->answered_end;
    for (uint64_t span = 0; first > log->first_kept && log->next - first < log->capacity; first--) {
        struct chunk *chunk = replay_log_at(log, first - 1);
        span += frame_span(chunk->frame.bytes);
        if (span > log->window_bytes && first < log->answered_end)
            break;
        if (chunk->answered)
            keep_payload(chunk);
    }
    log->first_kept = first;
}
