/* Decides which named tensors' partitions travel next, identically on every machine.
 *
 * The machines take turns of voting. A vote lists the tensors that are ready on the machine and
 * says how much of the credit is free; the servers AND the votes. From that one result every
 * machine grants the same partitions, best priority first. This is the logic alone: the caller
 * carries the votes. */
#pragma once

#include "worker/lib/order/cut.h"

struct ballot;

struct vote {
    uint64_t round;
    bool summon; /* the other machines may see no reason to vote unless prompted */
    char *bytes; /* the ballot's own; replace them by the AND of all votes */
    size_t size;
};

struct grant {
    struct description description;
    uint64_t partition;
};

enum status ballot_create(const struct roster *roster, struct ballot **created,
                          struct error *error);
void ballot_destroy(struct ballot *ballot);

/* One more local rank has the tensor ready. Its id is the description's subject. */
enum status ballot_note_ready(struct ballot *ballot, const struct description *description,
                              int32_t priority, struct error *error);

void ballot_note_summons(struct ballot *ballot, uint64_t round);

/* A granted partition has finished, which frees its part of the credit. */
void ballot_note_finished(struct ballot *ballot, const struct grant *grant);

/* True if this machine should vote now. One vote is out at a time. */
bool ballot_cast(struct ballot *ballot, struct vote *vote);

/* Reads the result. Take all the grants that follow from it before the next cast. */
enum status ballot_count(struct ballot *ballot, struct error *error);
bool ballot_next_grant(struct ballot *ballot, struct grant *grant);
