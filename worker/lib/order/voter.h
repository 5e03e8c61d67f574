/* Decides which named tensors' partitions travel next, identically on every machine.
 *
 * The machines take turns of voting. A vote lists the tensors that are ready on the machine and
 * says how much of the credit is free; the servers AND the votes. From that one result every
 * machine grants the same partitions, best priority first. This is the logic alone: the caller
 * carries the votes.
 *
 * NCCL needs all machines to make the same calls in the same order. So votes also settle when each
 * collective that is shared with it goes among the named tensors, and how partitions are split. */
#pragma once

#include "worker/lib/order/cut.h"
#include "worker/lib/stage/stage.h"

struct voter;

struct vote {
    uint64_t round;
    bool summon; /* the other machines may see no reason to vote unless prompted */
    char *bytes; /* the voter's own; replace them by the AND of all votes */
    size_t size;
};

struct grant {
    struct description description;
    uint64_t partition;
};

/* What a vote offers for the work that is shared with NCCL, and what its result settles. */
struct nccl_terms {
    uint32_t collectives;     /* of the result alone: so many more go next, before its grants */
    uint32_t lane_part;       /* the least of any machine's */
    const struct nccl_id *id; /* NULL from all machines but one */
};

enum status voter_create(const struct roster *roster, struct voter **created, struct error *error);
void voter_destroy(struct voter *voter);

/* One more local rank has the tensor ready. Its id is the description's subject. */
enum status voter_note_ready(struct voter *voter, const struct description *description,
                             int32_t priority, struct error *error);

/* One more shared collective is ready on all local ranks. */
void voter_note_collective(struct voter *voter);

void voter_note_summons(struct voter *voter, uint64_t round);

/* A granted partition has finished, which frees its part of the credit. */
void voter_note_finished(struct voter *voter, const struct grant *grant);

/* True if this machine should vote now. One vote is out at a time. */
bool voter_cast(struct voter *voter, struct nccl_terms offer, struct vote *vote);

/* Reads the result. Take all the grants that follow from it before the next cast. */
enum status voter_count(struct voter *voter, struct nccl_terms *terms, struct error *error);
bool voter_next_grant(struct voter *voter, struct grant *grant);
