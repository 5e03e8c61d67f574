#include "worker/lib/partition_state.h"

enum {
    WINDOWS_PER_REDUCTION = 16
};

/* A mean is divided once, by the servers. Only in 16 bits, where a machine's sum could overflow on
 * the wire, does each machine send its own mean. */
static uint32_t local_divisor(const struct roster *roster, const struct description *description)
{
    bool is_short =
        dtype_size(wire_dtype(description->wire, description->dtype)) == sizeof(uint16_t);
    return !roster_has_lanes(roster) || is_short ? roster->local_size : 1;
}

static enum reduction reduction_for(const struct description *description, uint32_t divisor)
{
    bool plain_sum = description->reduction == REDUCE_MEAN && divisor == 1;
    return plain_sum ? REDUCE_SUM : description->reduction;
}

static uint16_t machine_of(const struct roster *roster, uint32_t party)
{
    return party == ALL_RANKS ? EVERYONE : (uint16_t)(party / roster->local_size);
}

static int local_party(const struct roster *roster, uint32_t party)
{
    if (party == ALL_RANKS)
        return STEP_ALL;
    bool here = machine_of(roster, party) == roster_own_machine(roster);
    return here ? (int)(party % roster->local_size) : STEP_NONE;
}

static uint64_t slice_start(const struct roster *roster, const struct step *step)
{
    return min_u64(roster_own_local_rank(roster) * step->slice_capacity, step->count);
}

void partition_state_plan(struct partition_state *state, const struct roster *roster,
                          struct request *request, const struct local_message *command)
{
    const struct description *description = &request->description;
    struct partition partition = cut_partition(roster, description, request->next_partition++);
    size_t size = dtype_size(description->dtype);
    uint32_t divisor = local_divisor(roster, description);
    bool reads =
        partition.count && (partition.source == ALL_RANKS || partition.source == roster->self);
    bool writes =
        partition.count && (partition.target == ALL_RANKS || partition.target == roster->self);

    state->request = request;
    state->partition = partition = cut_split(roster, partition, command->lane_part);
    state->is_paired = command->is_paired;
    state->pairing = command->pairing & FRAME_PAIRING;
    state->lane_part = command->lane_part;
    struct step *step = &state->step;
    *step = (struct step){
        .count = partition.count,
        .dtype = description->dtype,
        .carried = cut_carried_type(roster, description),
        .input = reads ? request->input + partition.input_at * size : NULL,
        .output = writes ? request->output + partition.output_at * size : NULL,
        .source = local_party(roster, partition.source),
        .target = local_party(roster, partition.target),
        .reduction = reduction_for(description, divisor),
        .divisor = divisor,
        .slice_capacity = cut_slice_capacity(roster, partition.count),
        .nccl_count = partition.nccl_count,
        .is_mean = description->reduction == REDUCE_MEAN,
        .wire = description->wire,
        .seed = frame_seed(&(struct frame){.key = request->key}, roster_own_machine(roster)),
        .ring = request_order(request),
        .staging_offset = command->staging_offset,
        .ticket = request->ticket,
        .is_first = partition.is_first,
        .is_last = partition.is_last,
    };
    step->slice_count = min_u64(step->slice_capacity, step->count - slice_start(roster, step));
    step->slice_offset =
        max_u64(partition.input_at, partition.output_at) + slice_start(roster, step);
}

static void segment_done(struct segment *segment)
{
    struct partition_state *state = segment->owner;
    if (--state->open_segments == 0)
        loop_post(state->loop, state->task);
}

/* Of its larger buffer, on the wire. */
static uint64_t operation_bytes(const struct partition_state *state, const struct roster *roster)
{
    const struct description *description = &state->request->description;
    struct extent extent = cut_extent(roster, description);
    return wire_bytes(description->wire, state->step.carried, description->count) *
           max_u64(extent.input_blocks, extent.output_blocks);
}

/* A root's link receives little until a whole window has reached the relays, since their own chunks
 * leave before their results. So a short reduction has a short window. */
static uint32_t halvings_for(uint64_t bytes, const struct roster *roster)
{
    uint64_t windows = bytes / roster->geometry.window_bytes;
    return (windows < 2 * WINDOWS_PER_REDUCTION) + (windows < WINDOWS_PER_REDUCTION);
}

/* A block's own machine serves it, and the machines other than a root relay for that. A small
 * operation is quickest with the fewest messages, which is through one machine. Named tensors
 * come many at a time, so only the smallest do without the spare servers. */
static struct deal deal_for(const struct partition_state *state, const struct roster *roster)
{
    const struct description *description = &state->request->description;
    uint16_t source = machine_of(roster, state->partition.source);
    uint16_t target = machine_of(roster, state->partition.target);
    uint64_t small = roster->geometry.chunk_bytes / (state->request->name ? 4 : 1);
    uint64_t bytes = operation_bytes(state, roster);
    if (state->lane_part < WHOLE_PART)
        return (struct deal){DEAL_SPARES, .part = state->lane_part};
    if (bytes <= small)
        return (struct deal){.kind = DEAL_LEAD};
    switch (roster->machine_count > 1 ? description->collective : COLLECTIVE_ALLREDUCE) {
    case COLLECTIVE_REDUCE:
        return (struct deal){DEAL_RELAY, target, .halvings = halvings_for(bytes, roster)};
    case COLLECTIVE_BROADCAST:
        return (struct deal){DEAL_RELAY, .reducer = source};
    case COLLECTIVE_REDUCE_SCATTER:
        return (struct deal){state->is_paired ? DEAL_PAIRED_SUM : DEAL_DIRECT, .reducer = target};
    case COLLECTIVE_ALLGATHER:
        return (struct deal){state->is_paired ? DEAL_PAIRED_GATHER : DEAL_DIRECT,
                             .reducer = source};
    case COLLECTIVE_GATHER:
        return (struct deal){DEAL_DIRECT, .reducer = source};
    case COLLECTIVE_SCATTER:
        return (struct deal){DEAL_DIRECT, .reducer = target};
    default:
        return (struct deal){.kind = DEAL_SHARES};
    }
}

static bool uses_callers_buffers(const struct partition_state *state, const struct roster *roster)
{
    return roster->local_size == 1 && state->request->description.memory == MEMORY_HOST;
}

/* Those of the same block that are sure to give the lanes as much as this one. NCCL may take all.
 */
static uint64_t later_partitions(const struct partition_state *state, const struct roster *roster)
{
    const struct description *description = &state->request->description;
    const struct partition *partition = &state->partition;
    if (partition->count == 0 || cut_is_shared(roster, description))
        return 0;
    return (description->count - partition->input_at % description->count) / partition->count - 1;
}

/* `count` elements of this rank's slice, from `at`. */
static struct segment segment_of(struct partition_state *state, const struct roster *roster,
                                 uint64_t at, uint64_t count)
{
    const struct description *description = &state->request->description;
    const struct partition *partition = &state->partition;
    const struct step *step = &state->step;
    uint64_t skipped = wire_bytes(step->lane_wire, step->carried, at);
    uint32_t divisor = roster_worker_count(roster) / step->divisor;
    struct deal deal = deal_for(state, roster);
    return (struct segment){
        .description = *description,
        .offset = step->slice_offset + at,
        .count = count,
        .dtype = step->carried,
        .reduction = reduction_for(description, divisor),
        .divisor = divisor,
        .key = state->request->key,
        .source = machine_of(roster, partition->source),
        .target = machine_of(roster, partition->target),
        .deal = deal,
        .opens = partition->is_first && (!state->request->name || deal.kind == DEAL_LEAD),
        .pairing = state->pairing,
        .buffer_wire = step->lane_wire,
        .input = step->lane_input ? (const char *)step->lane_input + skipped : NULL,
        .output = step->lane_output ? (char *)step->lane_output + skipped : NULL,
        .output_lasts = uses_callers_buffers(state, roster),
        .done = segment_done,
        .owner = state,
    };
}

/* Only from one of the caller's buffers to another. A stage's memory may hold results that another
 * machine still lacks, until a later answer proves otherwise. */
static bool stays_on_rank(const struct partition_state *state, const struct roster *roster)
{
    const struct partition *partition = &state->partition;
    return uses_callers_buffers(state, roster) && !partition->is_first &&
           partition->source != ALL_RANKS && partition->source == partition->target;
}

/* Even an empty collective sends a header, and always on local rank 0's first lane, so that ranks
 * that disagree meet there. Named tensors are agreed already, and take the lanes in turn. */
void partition_state_send(struct partition_state *state, const struct roster *roster,
                          const struct lanes *lanes, uint64_t number)
{
    const struct geometry *geometry = &roster->geometry;
    const struct step *step = &state->step;
    if (!roster_has_lanes(roster) || (step->slice_count == 0 && roster_own_local_rank(roster) > 0))
        return;
    if (stays_on_rank(state, roster)) {
        if (step->source != STEP_NONE && step->lane_output != step->lane_input)
            memcpy(step->lane_output, step->lane_input,
                   step->slice_count * dtype_size(step->carried));
        state->segments[0].pairing = 0;
        return;
    }

    enum order order = request_order(state->request);
    uint64_t chunk_count =
        wire_capacity(state->request->description.wire, step->carried, geometry->chunk_bytes);
    uint64_t part_count =
        round_up(max_u64(divide_up(step->slice_count, geometry->lanes_per_order), 1), chunk_count);
    uint64_t parts = max_u64(divide_up(step->slice_count, part_count), 1);
    uint64_t first_lane_index = order == ORDER_PRIORITY ? number : 0;
    uint64_t least_part = step->slice_count -
                          min_u64(step->slice_count, (geometry->lanes_per_order - 1) * part_count);

    state->open_segments = (unsigned)parts;
    for (uint64_t i = 0; i < parts; i++) {
        uint64_t at = i * part_count;
        struct segment *segment = &state->segments[i];
        *segment = segment_of(state, roster, at, min_u64(part_count, step->slice_count - at));
        segment->later_count = later_partitions(state, roster) * least_part;
        segment->sequence = order == ORDER_PRIORITY ? number : state->request->sequence;
        lane_append(lanes_data(lanes, (first_lane_index + i) % geometry->lanes_per_order, order),
                    segment);
    }
}
