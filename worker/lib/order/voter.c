#include "worker/lib/order/voter.h"

#include <stdlib.h>
#include <string.h>

enum {
    UNITS_PER_PARTITION = 256, /* credit is counted in these, so small tensors use little of it */
    ROOM_LEVELS = 64,
    FIRST_WORD_COUNT = 6,
};

/* As it crosses the wire. Every field is made so that AND combines it. */
struct vote_data {
    uint64_t room; /* one bit for each 64th of the credit that is free, from the lowest */
    uint64_t fits; /* 0 if a ready tensor lies beyond the bitmap; everyone then doubles it */
    uint64_t collectives, lane_part; /* as many bits, from the lowest */
    struct nccl_id id;
    uint64_t ready[]; /* by tensor id */
};

struct tensor {
    struct description description;
    int32_t priority;
    uint32_t ready_ranks;
    bool is_pending;    /* ready here, with partitions yet to be granted */
    uint64_t agreed_in; /* the round; among equal priorities, the earlier goes first */
    uint64_t next_partition;
};

struct voter {
    const struct roster *roster;
    uint64_t credit;
    uint64_t unfinished;
    uint64_t grantable;

    /* These three have room for `tensor_capacity`, a multiple of 64. */
    size_t tensor_capacity;
    struct tensor *tensors;
    uint64_t *waiting; /* a bitmap of those that are ready here but not yet agreed */
    uint32_t *agreed;  /* a heap of those with partitions to grant, best first */
    size_t waiting_count;
    size_t agreed_count;
    uint64_t waiting_collectives;

    uint64_t round; /* of the vote that is out, or else of the next */
    bool vote_is_out;
    bool has_news;
    uint64_t summoned_until; /* someone waits for every round before this one */
    struct vote_data *vote_data;
    size_t word_count;
    struct nccl_id agreed_id;
};

static size_t vote_data_size(size_t word_count)
{
    return sizeof(struct vote_data) + word_count * sizeof(uint64_t);
}

/* The AND of two of these is that of the lesser count. */
static uint64_t low_bits(uint64_t count)
{
    return count >= 64 ? UINT64_MAX : ((uint64_t)1 << count) - 1;
}

static bool resize(void *array, size_t old_bytes, size_t new_bytes)
{
    char *grown = realloc(*(void **)array, new_bytes);
    if (!grown)
        return false;
    memset(grown + old_bytes, 0, new_bytes - old_bytes);
    *(void **)array = grown;
    return true;
}

static bool make_room_for(struct voter *voter, uint32_t id)
{
    size_t old = voter->tensor_capacity;
    size_t wanted = round_up(2 * (uint64_t)id + 1, 64);
    if (id < old)
        return true;
    if (!resize(&voter->tensors, old * sizeof(struct tensor), wanted * sizeof(struct tensor)) ||
        !resize(&voter->waiting, old / 8, wanted / 8) ||
        !resize(&voter->agreed, old * sizeof(uint32_t), wanted * sizeof(uint32_t)))
        return false;
    voter->tensor_capacity = wanted;
    return true;
}

static bool goes_before(const struct voter *voter, uint32_t one, uint32_t other)
{
    const struct tensor *a = &voter->tensors[one];
    const struct tensor *b = &voter->tensors[other];
    if (a->priority != b->priority)
        return a->priority > b->priority;
    return a->agreed_in != b->agreed_in ? a->agreed_in < b->agreed_in : one < other;
}

static void heap_push(struct voter *voter, uint32_t id)
{
    size_t at = voter->agreed_count++;
    for (; at > 0 && goes_before(voter, id, voter->agreed[(at - 1) / 2]); at = (at - 1) / 2)
        voter->agreed[at] = voter->agreed[(at - 1) / 2];
    voter->agreed[at] = id;
}

static void heap_pop(struct voter *voter)
{
    uint32_t *heap = voter->agreed;
    uint32_t id = heap[--voter->agreed_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < voter->agreed_count; at = child) {
        if (child + 1 < voter->agreed_count && goes_before(voter, heap[child + 1], heap[child]))
            child++;
        if (!goes_before(voter, heap[child], id))
            break;
        heap[at] = heap[child];
    }
    heap[at] = id;
}

static uint64_t cost_of(const struct voter *voter, const struct grant *grant)
{
    uint64_t count = cut_partition(voter->roster, &grant->description, grant->partition).count;
    uint64_t capacity = cut_partition_capacity(voter->roster, &grant->description);
    uint64_t of_full = voter->credit / cut_credit(voter->roster, grant->description.memory);
    return max_u64(divide_up(count * of_full, capacity), 1);
}

static struct grant best_partition(const struct voter *voter)
{
    const struct tensor *best = &voter->tensors[voter->agreed[0]];
    return (struct grant){best->description, best->next_partition};
}

static uint64_t room_level(const struct voter *voter)
{
    return (voter->credit - voter->unfinished) * ROOM_LEVELS / voter->credit;
}

static bool best_fits(const struct voter *voter, uint64_t room)
{
    struct grant best = best_partition(voter);
    return cost_of(voter, &best) <= room;
}

/* While partitions wait for credit, every machine votes as soon as it has some. Otherwise a round
 * starts only from news, so nothing spins while a rank is late; and a machine with nothing ready
 * stays out of it, since nothing could be agreed. */
static bool should_vote(const struct voter *voter)
{
    if (voter->vote_is_out)
        return false;
    if (voter->agreed_count > 0)
        return best_fits(voter, room_level(voter) * voter->credit / ROOM_LEVELS);
    return voter->waiting_count + voter->waiting_collectives > 0 &&
           (voter->has_news || voter->summoned_until > voter->round);
}

bool voter_cast(struct voter *voter, struct nccl_terms offer, struct vote *vote)
{
    if (!should_vote(voter))
        return false;

    struct vote_data *vote_data = voter->vote_data;
    vote_data->room = low_bits(room_level(voter));
    vote_data->collectives = low_bits(voter->waiting_collectives);
    vote_data->lane_part = low_bits(offer.lane_part);
    if (offer.id)
        vote_data->id = *offer.id;
    else
        memset(&vote_data->id, 0xff, sizeof vote_data->id);
    vote_data->fits = 1;
    memset(vote_data->ready, 0, voter->word_count * sizeof(uint64_t));
    for (size_t word = 0; word < voter->tensor_capacity / 64; word++) {
        if (word < voter->word_count)
            vote_data->ready[word] = voter->waiting[word];
        else if (voter->waiting[word])
            vote_data->fits = 0;
    }
    *vote = (struct vote){
        .round = voter->round,
        .summon = voter->agreed_count == 0 && voter->has_news,
        .bytes = (char *)vote_data,
        .size = vote_data_size(voter->word_count),
    };
    voter->vote_is_out = true;
    voter->has_news = voter->waiting_collectives > 64;
    return true;
}

enum status voter_count(struct voter *voter, struct nccl_terms *terms, struct error *error)
{
    const struct vote_data *vote_data = voter->vote_data;
    uint64_t level = (uint64_t)__builtin_popcountll(vote_data->room);
    voter->agreed_id = vote_data->id;
    *terms = (struct nccl_terms){(uint32_t)__builtin_popcountll(vote_data->collectives),
                                 (uint32_t)__builtin_popcountll(vote_data->lane_part),
                                 &voter->agreed_id};
    if (level > room_level(voter) || terms->collectives > voter->waiting_collectives ||
        (!vote_data->fits && voter->word_count * 64 >= MAX_TENSORS))
        return FAIL(error, STATUS_PEER, "%s got a result that no vote could have",
                    roster_own_label(voter->roster));
    for (size_t word = 0; word < min_u64(voter->word_count, voter->tensor_capacity / 64); word++) {
        uint64_t bits = vote_data->ready[word] & voter->waiting[word];
        voter->waiting[word] &= ~bits;
        for (; bits; bits &= bits - 1) {
            uint32_t id = (uint32_t)(word * 64) + (uint32_t)__builtin_ctzll(bits);
            voter->tensors[id].agreed_in = voter->round;
            voter->waiting_count--;
            heap_push(voter, id);
        }
    }
    voter->waiting_collectives -= terms->collectives;
    voter->grantable = level * voter->credit / ROOM_LEVELS;
    voter->vote_is_out = false;
    voter->round++;
    if (vote_data->fits)
        return STATUS_OK;

    voter->has_news = true;
    voter->word_count *= 2;
    if (!resize(&voter->vote_data, 0, vote_data_size(voter->word_count)))
        return FAIL_MEMORY(error, "votes");
    return STATUS_OK;
}

bool voter_next_grant(struct voter *voter, struct grant *grant)
{
    if (voter->agreed_count == 0 || !best_fits(voter, voter->grantable))
        return false;
    *grant = best_partition(voter);
    uint64_t cost = cost_of(voter, grant);
    voter->grantable -= cost;
    voter->unfinished += cost;
    struct tensor *tensor = &voter->tensors[voter->agreed[0]];
    tensor->next_partition++;
    tensor->is_pending =
        !cut_partition(voter->roster, &grant->description, grant->partition).is_last;
    if (!tensor->is_pending)
        heap_pop(voter);
    return true;
}

enum status voter_note_ready(struct voter *voter, const struct description *description,
                             int32_t priority, struct error *error)
{
    uint32_t id = description->subject;
    if (!make_room_for(voter, id))
        return FAIL_MEMORY(error, "votes");
    struct tensor *tensor = &voter->tensors[id];
    if (tensor->is_pending)
        return FAIL(error, STATUS_PEER,
                    "%s heard that tensor %u was ready again before it had left",
                    roster_own_label(voter->roster), id);
    if (++tensor->ready_ranks < voter->roster->local_size)
        return STATUS_OK;
    *tensor =
        (struct tensor){.description = *description, .priority = priority, .is_pending = true};
    voter->waiting[id / 64] |= (uint64_t)1 << id % 64;
    voter->waiting_count++;
    voter->has_news = true;
    return STATUS_OK;
}

void voter_note_collective(struct voter *voter)
{
    voter->waiting_collectives++;
    voter->has_news = true;
}

void voter_note_summons(struct voter *voter, uint64_t round)
{
    voter->summoned_until = max_u64(voter->summoned_until, round + 1);
}

void voter_note_finished(struct voter *voter, const struct grant *grant)
{
    voter->unfinished -= cost_of(voter, grant);
}

enum status voter_create(const struct roster *roster, struct voter **created, struct error *error)
{
    struct voter *voter = malloc(sizeof *voter);
    struct vote_data *vote_data = malloc(vote_data_size(FIRST_WORD_COUNT));
    if (!voter || !vote_data) {
        free(voter);
        free(vote_data);
        return FAIL_MEMORY(error, "votes");
    }
    *voter = (struct voter){
        .roster = roster,
        .credit = roster->geometry.credit * UNITS_PER_PARTITION,
        .vote_data = vote_data,
        .word_count = FIRST_WORD_COUNT,
    };
    *created = voter;
    return STATUS_OK;
}

void voter_destroy(struct voter *voter)
{
    if (!voter)
        return;
    free(voter->tensors);
    free(voter->waiting);
    free(voter->agreed);
    free(voter->vote_data);
    free(voter);
}
