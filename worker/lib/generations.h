/* A worker's way from one generation of an elastic job to the next. Each generation has a job group
 * of its own. When a roster brings a new one, the old groups are *retired*: their operations fail
 * with STATUS_REGROUPED, and the callers keep them until they ask for the new job. A job that is
 * not elastic has one generation.
 *
 * Nothing here waits. Calls come from the progress thread, or from a thread that has locked its
 * loop. */
#pragma once

#include "worker/lib/worker_state.h"

/* Ends all operations of the latest generation. No other loop may be running. */
void generations_fail(struct worker *worker, const struct error *failure);

/* For each roster, before its connections are made. */
enum status generations_follow(struct worker *worker, struct error *error);
void generations_report_ready(struct worker *worker);
void generations_hear_agreement(struct worker *worker, const Gs__Generation *agreement);

/* Frees the callers' groups if they are retired, and gives them the latest job. */
struct group *generations_hand_over(struct worker *worker);

/* The second is polled until it no longer gives STATUS_PENDING. It waits for the commit's request,
 * and then at most for `is_agreed`. */
enum status generations_begin_commit(struct worker *worker, struct error *error);
enum status generations_test_commit(struct worker *worker, struct error *error);

/* The first is for a rank that has done all that the job does, and the second for one that leaves
 * an elastic job early. The verdict follows. */
void generations_finish(struct worker *worker);
void generations_depart(struct worker *worker);

/* For a new scheduler. */
void generations_restate(struct worker *worker);

void generations_close(struct worker *worker);
