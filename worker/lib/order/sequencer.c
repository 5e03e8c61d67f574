#include "worker/lib/order/sequencer.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/fifo.h"
#include "common/control/describe.h"
#include "common/settings/settings.h"
#include "worker/lib/order/voter.h"

/* A collective, or one granted partition of a named tensor. */
struct upcoming {
    struct grant next;
    uint32_t ready_ranks;
    uint32_t first_ready; /* the local rank whose description this is */

    /* If it is shared with NCCL: its place among all that are, from 1, once a vote has given one.
     */
    uint64_t turn;
    uint32_t lane_part;
};

struct open_step {
    struct grant what;
    uint64_t staging_end;
    uint64_t sequence; /* of its collective */
    uint8_t pairing;   /* of this machine, and of all once it has combined */
    uint32_t reports[PHASE_COUNT];
};

/* Places are handed out and freed in step order. Both ends count bytes from the start. */
struct staging_ring {
    uint64_t size;
    uint64_t freed;
    uint64_t taken;
    bool starts_over; /* when it is empty */
};

struct queue {
    struct fifo upcoming;
    uint64_t upcoming_dropped;
    struct staging_ring rings[MEMORY_COUNT];

    struct open_step steps[MAX_OPEN_STEPS];
    uint64_t started[PHASE_COUNT + 1]; /* steps that have reached each phase, or the end */
    uint64_t combined;                 /* on every local rank */
    uint64_t reported[MAX_LOCAL_SIZE][PHASE_COUNT];
};

struct sequencer {
    struct task task;
    const struct group_info *group;
    const struct roster *roster;
    struct local_sink commands;
    bool halted;

    struct queue queues[ORDER_COUNT];
    uint64_t collectives_ready[MAX_LOCAL_SIZE];
    bool is_nexts_turn; /* of two collectives that are paired */

    struct wait_extent waits[MAX_LOCAL_SIZE]; /* each local rank's latest */
    struct wait_extent ahead;                 /* how far it may run ahead */

    struct voter *voter;
    struct lane *vote_lane;
    struct segment vote;

    struct stage_board *board;
    bool has_nccl_id; /* on the board */
    uint64_t turns_given, turns_taken;
    uint64_t first_without_turn; /* no collective before this one waits for a vote */
};

static void wake(struct sequencer *sequencer)
{
    loop_post(sequencer->group->loop, &sequencer->task);
}

static void halt_on(struct sequencer *sequencer, enum status status, struct error *error)
{
    if (status == STATUS_OK)
        return;
    if (status == STATUS_MEMORY)
        error_prefix(error, "%s is ", roster_own_label(sequencer->roster));
    sequencer->halted = true;
    fault_report(sequencer->group->faults, error);
}

static enum status add_upcoming(struct queue *queue, struct upcoming upcoming, struct error *error)
{
    struct upcoming *added = fifo_push(&queue->upcoming);
    if (!added)
        return FAIL_MEMORY(error, "pending operations");
    *added = upcoming;
    return STATUS_OK;
}

static enum status collective_ready(struct sequencer *sequencer,
                                    const struct local_message *message, struct error *error)
{
    struct queue *queue = &sequencer->queues[ORDER_CALL];
    uint64_t sequence = sequencer->collectives_ready[message->from]++;
    uint64_t index = sequence - queue->upcoming_dropped;
    if (index == queue->upcoming.count)
        TRY(add_upcoming(queue,
                         (struct upcoming){{message->description, 0}, .first_ready = message->from},
                         error));

    struct upcoming *upcoming = fifo_at(&queue->upcoming, index);
    if (memcmp(&upcoming->next.description, &message->description, sizeof message->description) !=
        0) {
        const struct node *local = &sequencer->roster->nodes[sequencer->roster->self];
        describe_mismatch(error, sequence, local[message->from].label, &message->description,
                          local[upcoming->first_ready].label, &upcoming->next.description);
        return error->status;
    }
    if (++upcoming->ready_ranks == sequencer->roster->local_size &&
        cut_is_shared(sequencer->roster, &message->description))
        voter_note_collective(sequencer->voter);
    return STATUS_OK;
}

static enum status count_report(struct sequencer *sequencer, const struct local_message *message,
                                struct error *error)
{
    struct queue *queue = &sequencer->queues[message->order];
    uint64_t step = queue->reported[message->from][message->phase]++;
    if (step >= queue->started[message->phase])
        return FAIL(error, STATUS_PEER, "%s reported a step that had not started",
                    sequencer->roster->nodes[sequencer->roster->self + message->from].label);
    struct open_step *open = &queue->steps[step % MAX_OPEN_STEPS];
    open->reports[message->phase]++;
    if (message->from == 0 && message->phase == PHASE_COMBINE)
        open->pairing = message->pairing & FRAME_PAIRING;
    return STATUS_OK;
}

void sequencer_receive(struct sequencer *sequencer, const struct local_message *message)
{
    struct error error;
    enum status status = STATUS_OK;
    if (sequencer->halted)
        return;
    if (message->from >= sequencer->roster->local_size)
        status =
            FAIL(&error, STATUS_PEER, "%s heard from a local rank that its group does not have",
                 roster_own_label(sequencer->roster));
    else if (message->type == LOCAL_REPORT)
        status = count_report(sequencer, message, &error);
    else if (message->type == LOCAL_READY && message->order == ORDER_CALL)
        status = collective_ready(sequencer, message, &error);
    else if (message->type == LOCAL_READY)
        status =
            voter_note_ready(sequencer->voter, &message->description, message->priority, &error);

    /* The job's first rank makes NCCL's id when it opens its GPU. */
    sequencer->has_nccl_id |= message->type == LOCAL_READY &&
                              sequencer->roster->self + message->from == 0 &&
                              message->description.memory == MEMORY_DEVICE;
    halt_on(sequencer, status, &error);
    wake(sequencer);
}

void sequencer_note_wait(struct sequencer *sequencer, const struct local_message *message)
{
    if (message->from < sequencer->roster->local_size)
        sequencer->waits[message->from] = message->extent;
    wake(sequencer);
}

static bool ring_take(struct staging_ring *ring, uint64_t bytes, uint64_t *offset)
{
    if (ring->starts_over && bytes > 0 && ring->freed == ring->taken)
        ring->freed = ring->taken = round_up(ring->taken, ring->size);
    uint64_t start = ring->taken;
    if (start % ring->size + bytes > ring->size)
        start = round_up(start, ring->size);
    if (start + bytes - ring->freed > ring->size)
        return false;
    *offset = start % ring->size;
    ring->taken = start + bytes;
    return true;
}

static void command(struct sequencer *sequencer, enum order order, enum phase phase,
                    struct local_message message)
{
    message.type = LOCAL_COMMAND;
    message.order = order;
    message.phase = phase;
    sequencer->queues[order].started[phase]++;
    sequencer->commands.deliver(sequencer->commands.owner, &message);
}

/* Whether the collective at `index` is ready here, and could travel beside the one before it. */
static bool pairs_here(const struct sequencer *sequencer, size_t index)
{
    const struct fifo *queued = &sequencer->queues[ORDER_CALL].upcoming;
    if (index >= queued->count)
        return false;
    const struct upcoming *before = fifo_at(queued, index - 1), *it = fifo_at(queued, index);
    return it->ready_ranks == sequencer->roster->local_size &&
           it->next.description.collective != before->next.description.collective &&
           cut_pairing_lag(sequencer->roster, &it->next.description) > 0 &&
           cut_pairing_lag(sequencer->roster, &before->next.description) > 0;
}

static uint8_t own_pairing(const struct sequencer *sequencer, size_t index)
{
    if (!pairs_here(sequencer, index + 1))
        return 0;
    return pairs_here(sequencer, index + 2) ? FRAME_PAIRING : FRAME_NEXT_PAIRS;
}

/* A reduce-scatter and an allgather that follow each other take turns, once both are ready on every
 * machine. Each step's result says whether they are, and all machines act on that a fixed number of
 * steps later, so that they agree. False while that result is awaited, which running ahead does not
 * do if this machine's own flags have settled it. */
static bool decide_pairing(const struct sequencer *sequencer, bool *is_paired)
{
    const struct queue *queue = &sequencer->queues[ORDER_CALL];
    const struct upcoming *first = fifo_front(&queue->upcoming);
    uint64_t lag = cut_pairing_lag(sequencer->roster, &first->next.description);
    if (lag == 0 || queue->started[PHASE_ENTER] < lag)
        return true;
    uint64_t index = queue->started[PHASE_ENTER] - lag;
    const struct open_step *step = &queue->steps[index % MAX_OPEN_STEPS];
    uint64_t ahead = step->pairing == FRAME_PAIRING ? 2 : step->pairing != 0;
    *is_paired = step->sequence + ahead > queue->upcoming_dropped && pairs_here(sequencer, 1);
    return index < queue->combined ||
           (ahead == 0 && queue->upcoming_dropped < sequencer->ahead.reach);
}

/* 1 for the second of a pair, whose last partition waits so that they finish in call order. */
static size_t take_turn(const struct sequencer *sequencer, bool *is_paired)
{
    const struct upcoming *next = fifo_at(&sequencer->queues[ORDER_CALL].upcoming, 1);
    *is_paired =
        !cut_partition(sequencer->roster, &next->next.description, next->next.partition).is_last;
    return *is_paired && sequencer->is_nexts_turn;
}

enum start {
    START_MADE,
    START_NOT_DUE,
    START_LACKS_ROOM,
};

static enum start start_step(struct sequencer *sequencer, enum order order)
{
    const struct roster *roster = sequencer->roster;
    struct queue *queue = &sequencer->queues[order];
    struct upcoming *upcoming = fifo_front(&queue->upcoming);
    bool is_paired = false;
    if (!upcoming || upcoming->ready_ranks < roster->local_size ||
        queue->started[PHASE_ENTER] - queue->started[PHASE_COUNT] == MAX_OPEN_STEPS ||
        (order == ORDER_CALL && !decide_pairing(sequencer, &is_paired)))
        return START_NOT_DUE;

    size_t index = is_paired ? take_turn(sequencer, &is_paired) : 0;
    upcoming = fifo_at(&queue->upcoming, index);
    const struct description *description = &upcoming->next.description;
    struct partition partition = cut_partition(roster, description, upcoming->next.partition);
    bool is_shared = partition.count > 0 && cut_is_shared(roster, description);
    if (is_shared && upcoming->turn != sequencer->turns_taken + 1)
        return START_NOT_DUE;

    struct local_message message = {
        .pairing = order == ORDER_CALL ? own_pairing(sequencer, index) : 0,
        .lane_part = is_shared ? upcoming->lane_part : WHOLE_PART,
        .is_paired = is_paired,
        .description = *description,
    };
    struct staging_ring *ring = &queue->rings[description->memory];
    partition = cut_split(roster, partition, message.lane_part);
    if (!ring_take(ring, cut_footprint(roster, description, partition.count),
                   &message.staging_offset))
        return START_LACKS_ROOM;

    queue->steps[queue->started[PHASE_ENTER] % MAX_OPEN_STEPS] =
        (struct open_step){upcoming->next, ring->taken, .sequence = queue->upcoming_dropped + index,
                           .pairing = message.pairing};
    sequencer->is_nexts_turn ^= is_paired;
    upcoming->next.partition++;
    if (order == ORDER_PRIORITY || partition.is_last) {
        fifo_pop(&queue->upcoming);
        queue->upcoming_dropped++;
        sequencer->turns_taken += is_shared;
    }
    command(sequencer, order, PHASE_ENTER, message);
    return START_MADE;
}

/* The step at `index`, if every local rank has reported this phase of it. */
static const struct open_step *step_through(const struct sequencer *sequencer,
                                            const struct queue *queue, enum phase phase,
                                            uint64_t index)
{
    const struct open_step *step = &queue->steps[index % MAX_OPEN_STEPS];
    bool through =
        index < queue->started[phase] && step->reports[phase] == sequencer->roster->local_size;
    return through ? step : NULL;
}

static void free_staging(struct queue *queue, const struct open_step *step)
{
    struct staging_ring *ring = &queue->rings[step->what.description.memory];
    ring->freed = max_u64(ring->freed, step->staging_end);
}

/* The oldest collective with a step that has yet to leave, or the second of a pair. */
static uint64_t next_to_leave(const struct queue *queue)
{
    uint64_t index = queue->started[PHASE_LEAVE];
    return index < queue->started[PHASE_ENTER] ? queue->steps[index % MAX_OPEN_STEPS].sequence
                                               : queue->upcoming_dropped;
}

/* A rank is sure to be waiting still only while some of what it waits for has yet to leave. */
static void consider_waits(struct sequencer *sequencer)
{
    struct wait_extent all = sequencer->waits[0];
    for (uint32_t rank = 1; rank < sequencer->roster->local_size; rank++) {
        all.awaited = min_u64(all.awaited, sequencer->waits[rank].awaited);
        all.reach = min_u64(all.reach, sequencer->waits[rank].reach);
    }
    if (all.awaited <=
        max_u64(sequencer->ahead.awaited, next_to_leave(&sequencer->queues[ORDER_CALL])))
        return;
    sequencer->ahead = all;
    struct local_message message = local_message_of_wait(LOCAL_RUN_AHEAD, all);
    sequencer->commands.deliver(sequencer->commands.owner, &message);
}

/* A step that leaves early holds up all that enter after it. So it leaves only to make room for the
 * next, or when no more are to come. */
static bool leave_early(struct sequencer *sequencer, enum start next)
{
    struct queue *queue = &sequencer->queues[ORDER_CALL];
    const struct open_step *step = &queue->steps[queue->started[PHASE_LEAVE] % MAX_OPEN_STEPS];
    if (queue->started[PHASE_LEAVE] == queue->started[PHASE_ENTER] ||
        step->sequence >= sequencer->ahead.awaited ||
        step->what.description.memory != MEMORY_DEVICE ||
        (next == START_NOT_DUE && queue->upcoming_dropped < sequencer->ahead.reach))
        return false;
    free_staging(queue, step);
    command(sequencer, ORDER_CALL, PHASE_LEAVE, (struct local_message){.is_early = true});
    return true;
}

static void advance(struct sequencer *sequencer, enum order order)
{
    struct queue *queue = &sequencer->queues[order];
    while (step_through(sequencer, queue, PHASE_ENTER, queue->started[PHASE_COMBINE]))
        command(sequencer, order, PHASE_COMBINE, (struct local_message){0});
    while (step_through(sequencer, queue, PHASE_COMBINE, queue->combined)) {
        if (queue->combined++ == queue->started[PHASE_LEAVE])
            command(sequencer, order, PHASE_LEAVE, (struct local_message){0});
    }
    for (const struct open_step *step;
         (step = step_through(sequencer, queue, PHASE_LEAVE, queue->started[PHASE_COUNT]));) {
        free_staging(queue, step);
        queue->started[PHASE_COUNT]++;
        if (order == ORDER_PRIORITY)
            voter_note_finished(sequencer->voter, &step->what);
    }
    for (enum start next; (next = start_step(sequencer, order)) == START_MADE ||
                          (order == ORDER_CALL && leave_early(sequencer, next));)
        continue;
}

static void give_turn(struct sequencer *sequencer, struct upcoming *upcoming,
                      const struct nccl_terms *terms)
{
    if (!cut_is_shared(sequencer->roster, &upcoming->next.description))
        return;
    if (!sequencer->has_nccl_id)
        sequencer->board->job_id = *terms->id;
    sequencer->has_nccl_id = true;
    upcoming->turn = ++sequencer->turns_given;
    upcoming->lane_part = terms->lane_part;
}

static void give_collectives_turns(struct sequencer *sequencer, const struct nccl_terms *terms)
{
    const struct queue *queue = &sequencer->queues[ORDER_CALL];
    uint64_t *next = &sequencer->first_without_turn;
    *next = max_u64(*next, queue->upcoming_dropped);
    for (uint64_t last = sequencer->turns_given + terms->collectives;
         sequencer->turns_given < last;)
        give_turn(sequencer, fifo_at(&queue->upcoming, (*next)++ - queue->upcoming_dropped), terms);
}

static enum status follow_vote(struct sequencer *sequencer, struct error *error)
{
    struct nccl_terms terms;
    TRY(voter_count(sequencer->voter, &terms, error));
    give_collectives_turns(sequencer, &terms);
    struct upcoming granted = {.ready_ranks = sequencer->roster->local_size};
    while (voter_next_grant(sequencer->voter, &granted.next)) {
        give_turn(sequencer, &granted, &terms);
        TRY(add_upcoming(&sequencer->queues[ORDER_PRIORITY], granted, error));
    }
    return STATUS_OK;
}

static void count_vote(struct segment *vote)
{
    struct sequencer *sequencer = vote->owner;
    struct error error;
    halt_on(sequencer, follow_vote(sequencer, &error), &error);
    wake(sequencer);
}

static void cast_vote(struct sequencer *sequencer)
{
    struct vote vote;
    struct nccl_terms offer = {
        .lane_part = sequencer->group->spare_part,
        .id = sequencer->has_nccl_id && sequencer->roster->self == 0 ? &sequencer->board->job_id
                                                                     : NULL,
    };
    if (!voter_cast(sequencer->voter, offer, &vote))
        return;
    sequencer->vote = (struct segment){
        .description = {.collective = COLLECTIVE_VOTE, .count = vote.size, .dtype = DTYPE_U8},
        .sequence = vote.round,
        .count = vote.size,
        .dtype = DTYPE_U8,
        .reduction = REDUCE_AND,
        .divisor = 1,
        .source = EVERYONE,
        .target = EVERYONE,
        .deal.kind = DEAL_LEAD,
        .summon = vote.summon,
        .input = vote.bytes,
        .output = vote.bytes,
        .done = count_vote,
        .owner = sequencer,
    };
    if (sequencer->vote_lane)
        lane_append(sequencer->vote_lane, &sequencer->vote);
    else
        count_vote(&sequencer->vote);
}

static void summoned(void *owner, uint64_t round)
{
    struct sequencer *sequencer = owner;
    voter_note_summons(sequencer->voter, round);
    wake(sequencer);
}

static void progress(struct task *task)
{
    struct sequencer *sequencer = CONTAINER_OF(task, struct sequencer, task);
    if (sequencer->halted)
        return;
    consider_waits(sequencer);
    uint64_t turns_taken; /* one order's turn may let the other's follow */
    do {
        turns_taken = sequencer->turns_taken;
        advance(sequencer, ORDER_CALL);
        advance(sequencer, ORDER_PRIORITY);
    } while (turns_taken != sequencer->turns_taken);
    cast_vote(sequencer);
}

enum status sequencer_create(const struct group_info *group, struct lane *vote_lane,
                             struct stage_board *board, struct local_sink commands,
                             struct sequencer **created, struct error *error)
{
    struct sequencer *sequencer = calloc(1, sizeof *sequencer);
    if (!sequencer)
        return FAIL_MEMORY(error, "the sequencer");
    sequencer->task.run = progress;
    sequencer->group = group;
    sequencer->roster = group->roster;
    sequencer->commands = commands;
    sequencer->vote_lane = vote_lane;
    sequencer->board = board;
    for (int order = 0; order < ORDER_COUNT; order++) {
        sequencer->queues[order].upcoming = FIFO_OF(struct upcoming);
        for (int memory = 0; memory < MEMORY_COUNT; memory++)
            sequencer->queues[order].rings[memory].size = cut_staging_bytes(group->roster, memory);
        /* This keeps light traffic in the cache. But results may land in a GPU's staging, where
         * they must last until every machine has left the step; so all must use the same places. */
        sequencer->queues[order].rings[MEMORY_HOST].starts_over = true;
    }
    if (voter_create(group->roster, &sequencer->voter, error) != STATUS_OK) {
        free(sequencer);
        return error->status;
    }
    if (vote_lane)
        lane_on_summons(vote_lane, summoned, sequencer);
    *created = sequencer;
    return STATUS_OK;
}

void sequencer_destroy(struct sequencer *sequencer)
{
    if (!sequencer)
        return;
    loop_cancel(sequencer->group->loop, &sequencer->task);
    lane_withdraw(&sequencer->vote);
    for (int order = 0; order < ORDER_COUNT; order++)
        fifo_free(&sequencer->queues[order].upcoming);
    voter_destroy(sequencer->voter);
    free(sequencer);
}
