#include "worker/lib/order/ballot.h"

#include <stdlib.h>
#include <string.h>

enum {
    UNITS_PER_PARTITION = 256, /* credit is counted in these, so small tensors use little of it */
    ROOM_LEVELS = 64,
    FIRST_WORD_COUNT = 6,
};

/* As it crosses the wire. Every field is made so that AND combines it. */
struct paper {
    uint64_t room;    /* one bit for each 64th of the credit that is free, from the lowest */
    uint64_t fits;    /* 0 if a ready tensor lies beyond the bitmap; everyone then doubles it */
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

struct ballot {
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

    uint64_t round; /* of the vote that is out, or else of the next */
    bool vote_is_out;
    bool has_news;
    uint64_t summoned_until; /* someone waits for every round before this one */
    struct paper *paper;
    size_t word_count;
};

static size_t paper_size(size_t word_count)
{
    return sizeof(struct paper) + word_count * sizeof(uint64_t);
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

static bool make_room_for(struct ballot *ballot, uint32_t id)
{
    size_t old = ballot->tensor_capacity;
    size_t wanted = round_up(2 * (uint64_t)id + 1, 64);
    if (id < old)
        return true;
    if (!resize(&ballot->tensors, old * sizeof(struct tensor), wanted * sizeof(struct tensor)) ||
        !resize(&ballot->waiting, old / 8, wanted / 8) ||
        !resize(&ballot->agreed, old * sizeof(uint32_t), wanted * sizeof(uint32_t)))
        return false;
    ballot->tensor_capacity = wanted;
    return true;
}

static bool goes_before(const struct ballot *ballot, uint32_t one, uint32_t other)
{
    const struct tensor *a = &ballot->tensors[one];
    const struct tensor *b = &ballot->tensors[other];
    if (a->priority != b->priority)
        return a->priority > b->priority;
    return a->agreed_in != b->agreed_in ? a->agreed_in < b->agreed_in : one < other;
}

static void heap_push(struct ballot *ballot, uint32_t id)
{
    size_t at = ballot->agreed_count++;
    for (; at > 0 && goes_before(ballot, id, ballot->agreed[(at - 1) / 2]); at = (at - 1) / 2)
        ballot->agreed[at] = ballot->agreed[(at - 1) / 2];
    ballot->agreed[at] = id;
}

static void heap_pop(struct ballot *ballot)
{
    uint32_t *heap = ballot->agreed;
    uint32_t id = heap[--ballot->agreed_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < ballot->agreed_count; at = child) {
        if (child + 1 < ballot->agreed_count && goes_before(ballot, heap[child + 1], heap[child]))
            child++;
        if (!goes_before(ballot, heap[child], id))
            break;
        heap[at] = heap[child];
    }
    heap[at] = id;
}

static uint64_t cost_of(const struct ballot *ballot, const struct grant *grant)
{
    uint64_t count = cut_partition(ballot->roster, &grant->description, grant->partition).count;
    uint64_t capacity = cut_partition_capacity(ballot->roster, &grant->description);
    return max_u64(divide_up(count * UNITS_PER_PARTITION, capacity), 1);
}

static struct grant best_partition(const struct ballot *ballot)
{
    const struct tensor *best = &ballot->tensors[ballot->agreed[0]];
    return (struct grant){best->description, best->next_partition};
}

static uint64_t room_level(const struct ballot *ballot)
{
    return (ballot->credit - ballot->unfinished) * ROOM_LEVELS / ballot->credit;
}

static bool best_fits(const struct ballot *ballot, uint64_t room)
{
    struct grant best = best_partition(ballot);
    return cost_of(ballot, &best) <= room;
}

/* While partitions wait for credit, every machine votes as soon as it has some. Otherwise a round
 * starts only from news, so nothing spins while a rank is late; and a machine with nothing ready
 * stays out of it, since nothing could be agreed. */
static bool should_vote(const struct ballot *ballot)
{
    if (ballot->vote_is_out)
        return false;
    if (ballot->agreed_count > 0)
        return best_fits(ballot, room_level(ballot) * ballot->credit / ROOM_LEVELS);
    return ballot->waiting_count > 0 &&
           (ballot->has_news || ballot->summoned_until > ballot->round);
}

bool ballot_cast(struct ballot *ballot, struct vote *vote)
{
    if (!should_vote(ballot))
        return false;

    struct paper *paper = ballot->paper;
    uint64_t level = room_level(ballot);
    paper->room = level == ROOM_LEVELS ? UINT64_MAX : ((uint64_t)1 << level) - 1;
    paper->fits = 1;
    memset(paper->ready, 0, ballot->word_count * sizeof(uint64_t));
    for (size_t word = 0; word < ballot->tensor_capacity / 64; word++) {
        if (word < ballot->word_count)
            paper->ready[word] = ballot->waiting[word];
        else if (ballot->waiting[word])
            paper->fits = 0;
    }
    *vote = (struct vote){
        .round = ballot->round,
        .summon = ballot->agreed_count == 0 && ballot->has_news,
        .bytes = (char *)paper,
        .size = paper_size(ballot->word_count),
    };
    ballot->vote_is_out = true;
    ballot->has_news = false;
    return true;
}

enum status ballot_count(struct ballot *ballot, struct error *error)
{
    const struct paper *paper = ballot->paper;
    uint64_t level = (uint64_t)__builtin_popcountll(paper->room);
    if (level > room_level(ballot) || (!paper->fits && ballot->word_count * 64 >= MAX_TENSORS))
        return FAIL(error, STATUS_PEER, "%s got a result that no vote could have",
                    roster_own_label(ballot->roster));
    for (size_t word = 0; word < min_u64(ballot->word_count, ballot->tensor_capacity / 64);
         word++) {
        uint64_t bits = paper->ready[word] & ballot->waiting[word];
        ballot->waiting[word] &= ~bits;
        for (; bits; bits &= bits - 1) {
            uint32_t id = (uint32_t)(word * 64) + (uint32_t)__builtin_ctzll(bits);
            ballot->tensors[id].agreed_in = ballot->round;
            ballot->waiting_count--;
            heap_push(ballot, id);
        }
    }
    ballot->grantable = level * ballot->credit / ROOM_LEVELS;
    ballot->vote_is_out = false;
    ballot->round++;
    if (paper->fits)
        return STATUS_OK;

    ballot->has_news = true;
    ballot->word_count *= 2;
    if (!resize(&ballot->paper, 0, paper_size(ballot->word_count)))
        return FAIL_MEMORY(error, "votes");
    return STATUS_OK;
}

bool ballot_next_grant(struct ballot *ballot, struct grant *grant)
{
    if (ballot->agreed_count == 0 || !best_fits(ballot, ballot->grantable))
        return false;
    *grant = best_partition(ballot);
    uint64_t cost = cost_of(ballot, grant);
    ballot->grantable -= cost;
    ballot->unfinished += cost;
    struct tensor *tensor = &ballot->tensors[ballot->agreed[0]];
    tensor->next_partition++;
    tensor->is_pending =
        !cut_partition(ballot->roster, &grant->description, grant->partition).is_last;
    if (!tensor->is_pending)
        heap_pop(ballot);
    return true;
}

enum status ballot_note_ready(struct ballot *ballot, const struct description *description,
                              int32_t priority, struct error *error)
{
    uint32_t id = description->subject;
    if (!make_room_for(ballot, id))
        return FAIL_MEMORY(error, "votes");
    struct tensor *tensor = &ballot->tensors[id];
    if (tensor->is_pending)
        return FAIL(error, STATUS_PEER,
                    "%s heard that tensor %u was ready again before it had left",
                    roster_own_label(ballot->roster), id);
    if (++tensor->ready_ranks < ballot->roster->local_size)
        return STATUS_OK;
    *tensor =
        (struct tensor){.description = *description, .priority = priority, .is_pending = true};
    ballot->waiting[id / 64] |= (uint64_t)1 << id % 64;
    ballot->waiting_count++;
    ballot->has_news = true;
    return STATUS_OK;
}

void ballot_note_summons(struct ballot *ballot, uint64_t round)
{
    ballot->summoned_until = max_u64(ballot->summoned_until, round + 1);
}

void ballot_note_finished(struct ballot *ballot, const struct grant *grant)
{
    ballot->unfinished -= cost_of(ballot, grant);
}

enum status ballot_create(const struct roster *roster, struct ballot **created, struct error *error)
{
    struct ballot *ballot = malloc(sizeof *ballot);
    struct paper *paper = malloc(paper_size(FIRST_WORD_COUNT));
    if (!ballot || !paper) {
        free(ballot);
        free(paper);
        return FAIL_MEMORY(error, "votes");
    }
    *ballot = (struct ballot){
        .roster = roster,
        .credit = roster->geometry.credit * UNITS_PER_PARTITION,
        .paper = paper,
        .word_count = FIRST_WORD_COUNT,
    };
    *created = ballot;
    return STATUS_OK;
}

void ballot_destroy(struct ballot *ballot)
{
    if (!ballot)
        return;
    free(ballot->tensors);
    free(ballot->waiting);
    free(ballot->agreed);
    free(ballot->paper);
    free(ballot);
}
