#include "worker/lib/generations.h"

#include "worker/lib/operation.h"

static void destroy_groups(struct group *job, bool is_spent)
{
    for (struct group *group = job, *newer; group; group = newer) {
        newer = group->newer;
        group_destroy(group, is_spent);
    }
}

/* Callers get their buffers back only when neither a thread nor a GPU can touch them. */
void generations_fail(struct worker *worker, const struct error *failure)
{
    for (struct group *group = worker->job; group; group = group->newer) {
        lanes_abandon(&group->lanes);
        stages_abort(&group->pipeline.stages);
    }
    for (struct group *group = worker->job; group; group = group->newer)
        intake_fail(&group->pipeline.intake, failure);
}

static void count_commit(struct generations *generations)
{
    if (generations->commit.request && generations->commit.request->status == STATUS_OK)
        generations->commits = max_u64(generations->commits, generations->commit.number);
}

static void retire(struct worker *worker)
{
    struct runtime *runtime = &worker->runtime;
    struct mailbox closed = runtime->mailbox;
    struct error cause;
    error_set(&cause, STATUS_REGROUPED, "the job has regrouped, as %s",
              worker->member.roster->news);
    mailbox_close(&runtime->mailbox);
    mailbox_open(&runtime->mailbox, closed.mesh, closed.has_left);
    fifo_free(&runtime->commands);
    runtime->counters.open_count = 0;
    for (struct group *group = worker->job; group; group = group->newer)
        group_retire(group);
    generations_fail(worker, &cause);
    count_commit(&worker->generations);
}

enum status generations_follow(struct worker *worker, struct error *error)
{
    struct generations *generations = &worker->generations;
    const struct roster *roster = worker->member.roster;
    if (!worker->job->has_lanes) {
        worker->job->info.id = roster->generation;
        generations->stateless_commits = roster->nodes[roster->self].is_newcomer ? UINT64_MAX : 0;
    }
    if (worker->job->info.id == roster->generation)
        return STATUS_OK;

    struct group *next =
        group_create(&worker->runtime, NULL, 0, "", worker->job->info.stall_timeout);
    if (!next)
        return FAIL_MEMORY(error, "the context");
    retire(worker);
    if (worker->job != generations->callers_job)
        destroy_groups(worker->job, false);
    worker->job = next;
    next->info.id = roster->generation;
    generations->is_invited = false;
    member_clear_signal(&worker->member, &generations->is_agreed);
    if (worker->runtime.local)
        local_relabel(worker->runtime.local, roster);
    if (generations->is_finishing)
        generations_depart(worker);
    return STATUS_OK;
}

void generations_report_ready(struct worker *worker)
{
    struct generations *generations = &worker->generations;
    const struct roster *roster = worker->member.roster;
    Gs__Ready ready = GS__READY__INIT;
    ready.progress = worker->runtime.counters.finished;
    ready.commits = generations->commits;
    ready.has_state = !roster->nodes[roster->self].is_newcomer ||
                      generations->commits > generations->stateless_commits;
    member_report_ready(&worker->member, ready);
    if (!roster->measures && roster->geometry.min_machines == 0)
        member_signal(&worker->member, &generations->is_agreed);
}

static bool waits_at_commit(const struct worker *worker)
{
    const struct generations *generations = &worker->generations;
    return generations->commit.request && generations->commit.request->status == STATUS_OK &&
           generations->commit.regroups && generations->commit.generation == worker->job->info.id;
}

static void announce_commit(struct worker *worker)
{
    Gs__Generation generation = GS__GENERATION__INIT;
    generation.id = worker->job->info.id;
    member_send(&worker->member, ENVELOPE(AT_COMMIT, at_commit, &generation));
}

void generations_hear_agreement(struct worker *worker, const Gs__Generation *agreement)
{
    struct generations *generations = &worker->generations;
    if (agreement->id != worker->job->info.id)
        return;
    member_signal(&worker->member, &worker->member.knows_agreement);
    if (waits_at_commit(worker))
        return;
    generations->commits = max_u64(generations->commits, agreement->commits);
    generations->stateless_commits = min_u64(generations->stateless_commits, agreement->commits);
    member_signal(&worker->member, &generations->is_agreed);
}

/* By an agreement, every rank has retired the old groups, so their shared memory is spent. */
struct group *generations_hand_over(struct worker *worker)
{
    if (worker->generations.callers_job != worker->job)
        destroy_groups(worker->generations.callers_job, true);
    return worker->generations.callers_job = worker->job;
}

enum status generations_begin_commit(struct worker *worker, struct error *error)
{
    struct generations *generations = &worker->generations;
    struct group *job = generations->callers_job;
    const struct roster *roster = job->info.roster;
    if (generations->commit.request)
        return FAIL(error, STATUS_ARGUMENT, "another thread of this rank is in a commit");
    generations->commit.number = generations->commits + 1;
    generations->commit.generation = job->info.id;
    generations->commit.regroups =
        generations->is_invited || roster->machine_count < roster->geometry.min_machines;
    uint8_t *flag = &generations->commit.regroups;
    struct operation operation = {COLLECTIVE_ALLREDUCE, flag, flag, 1, DTYPE_U8, .op = REDUCE_MAX};
    return operation_start(&job->pipeline, &operation, &generations->commit.request, error);
}

enum status generations_test_commit(struct worker *worker, struct error *error)
{
    struct generations *generations = &worker->generations;
    enum status status = request_wait(generations->commit.request, 0, error);
    count_commit(generations);
    if (waits_at_commit(worker) && generations->is_agreed) {
        member_clear_signal(&worker->member, &generations->is_agreed);
        announce_commit(worker);
    }
    bool has_ended = worker->member.state == MEMBER_ENDED;
    if (status == STATUS_PENDING || (!generations->is_agreed && !has_ended))
        return STATUS_PENDING;
    member_check(&worker->member, error);
    request_release(generations->commit.request);
    generations->commit.request = NULL;
    return generations->commits >= generations->commit.number ? STATUS_OK : error->status;
}

static void say_goodbye(struct worker *worker, bool departs)
{
    Gs__Goodbye goodbye = GS__GOODBYE__INIT;
    goodbye.group = worker->job->info.id;
    goodbye.departs = departs;
    goodbye.commits = worker->generations.commits;
    worker->generations.is_finishing = !departs;
    member_leave(&worker->member, goodbye);
}

/* The others may have a step to repeat, in which this rank will have no part. */
void generations_finish(struct worker *worker)
{
    say_goodbye(worker, worker->generations.callers_job != worker->job);
}

void generations_depart(struct worker *worker)
{
    say_goodbye(worker, true);
}

void generations_restate(struct worker *worker)
{
    if (waits_at_commit(worker))
        announce_commit(worker);
    if (worker->generations.is_finishing)
        generations_finish(worker);
}

void generations_close(struct worker *worker)
{
    if (worker->generations.callers_job != worker->job)
        destroy_groups(worker->generations.callers_job, false);
    destroy_groups(worker->job, false);
}
