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
    *log->uncut_end = segment;
    log->uncut_end = &segment->next;
}

/* The elements of the segment's next chunk, and their bytes on the wire. */
static uint32_t next_count(const struct replay_log *log, const struct segment *segment)
{
    uint64_t most = wire_capacity(segment->description.wire, segment->dtype, log->chunk_bytes);
    return (uint32_t)min_u64(segment->count - segment->cut_count, most);
}

static uint32_t next_bytes(const struct replay_log *log, const struct segment *segment)
{
    return (uint32_t)wire_bytes(segment->description.wire, segment->dtype,
                                next_count(log, segment));
}

uint64_t replay_log_span(const struct replay_log *log, uint64_t position)
{
    if (position < log->next)
        return frame_span(replay_log_at(log, position)->frame.bytes);
    return log->uncut ? frame_span(next_bytes(log, log->uncut)) : 0;
}

static struct frame next_frame(const struct replay_log *log, const struct segment *segment)
{
    bool contributes = party_includes(segment->source, log->member);
    return (struct frame){
        .type = FRAME_CHUNK,
        .flags = (contributes ? FRAME_HAS_PAYLOAD : 0) | (segment->summon ? FRAME_SUMMON : 0),
        .dtype = segment->dtype,
        .reduction = segment->reduction,
        .position = (uint32_t)log->next,
        .key = segment->key,
        .sequence = segment->sequence,
        .description = segment->description,
        .offset = segment->offset + segment->cut_count,
        .bytes = next_bytes(log, segment),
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

void replay_log_cut(struct replay_log *log)
{
    struct segment *segment = log->uncut;
    struct frame frame = next_frame(log, segment);
    bool receives = frame.bytes > 0 && party_includes(frame.target, log->member);
    uint32_t count = next_count(log, segment);
    uint64_t skipped = segment->cut_count * dtype_size(segment->dtype);
    segment->cut_count += count;
    bool is_last = segment->cut_count == segment->count;
    struct chunk *chunk = replay_log_at(log, log->next++);
    *chunk = (struct chunk){
        .frame = frame,
        .payload = frame_payload_bytes(&frame) ? segment->input + skipped : NULL,
        .output = receives ? segment->output + skipped : NULL,
        .ends = is_last ? segment : NULL,
        .keep = log->keep + log->keep_next,
        .count = count,
    };
    if (chunk->payload && chunk_is_coded(chunk))
        encode(chunk, log->member);
    log->keep_next += frame.bytes;
    if (log->keep_next >= log->keep_bytes)
        log->keep_next = 0;
    if (is_last && !(log->uncut = segment->next))
        log->uncut_end = &log->uncut;
}

static void keep_payload(struct chunk *chunk)
{
    if (chunk->payload && chunk->payload != chunk->keep)
        chunk->payload = memcpy(chunk->keep, chunk->payload, chunk->frame.bytes);
}

void replay_log_answer(struct chunk *chunk, const void *result)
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

void replay_log_settle(struct replay_log *log)
{
    while (log->oldest < log->next && replay_log_at(log, log->oldest)->answered) {
        struct segment *ended = replay_log_at(log, log->oldest++)->ends;
        if (ended)
            ended->done(ended);
    }
}

uint64_t replay_log_secure(struct replay_log *log)
{
    uint64_t first = log->next;
    for (uint64_t span = 0; first > 0 && log->next - first < log->capacity; first--) {
        span += replay_log_span(log, first - 1);
        if (span > log->keep_bytes)
            break;
        if (replay_log_at(log, first - 1)->answered)
            keep_payload(replay_log_at(log, first - 1));
    }
    return first;
}
