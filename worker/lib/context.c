#include "worker/lib/context.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/node/notice.h"
#include "common/node/torch_store.h"
#include "common/settings/placement.h"
#include "worker/lib/generations.h"

static void lock(const struct worker *worker)
{
    loop_lock(worker->member.mesh.loops[0]);
}

static void unlock(const struct worker *worker)
{
    loop_unlock(worker->member.mesh.loops[0]);
}

struct joining {
    struct member *member;
    struct interrupt interrupt;
};

static enum status check_joining(void *owner, struct error *error)
{
    const struct joining *joining = owner;
    TRY(member_check(joining->member, error));
    return interrupt_check(joining->interrupt, error);
}

/* It may wait for the GPU, so it is not done under the lock. */
static void close_device(struct device_state *state)
{
    if (state)
        state->close(state);
}

static enum status take_latest_job(struct worker *worker, struct interrupt interrupt,
                                   struct group **job, struct error *error)
{
    for (bool is_agreed = false; !is_agreed;) {
        struct device_state *spent = NULL;
        TRY(member_await(&worker->member, &worker->generations.is_agreed, interrupt, error));
        lock(worker);
        if ((is_agreed = worker->generations.is_agreed) && *job != worker->job) {
            *job = generations_hand_over(worker);
            spent = worker->runtime.device_state;
            worker->runtime.device_state = NULL;
        }
        unlock(worker);
        close_device(spent);
    }
    return STATUS_OK;
}

static Gs__Envelope *recall(void *member, bool *is_agreed)
{
    return member_recall(member, is_agreed);
}

static enum status start_deputy(struct instance *instance, struct error *error)
{
    struct member *member = &instance->worker.member;
    int fd = member->joiner.deputy_fd;
    member->joiner.deputy_fd = -1;
    struct own_worker own = {member->joiner.id, recall, member};
    return fd < 0 ? STATUS_OK
                  : deputy_start(&instance->deputy, &instance->settings, fd, own, error);
}

static enum status await_assembly(struct instance *instance, struct interrupt interrupt,
                                  struct group **job, struct error *error)
{
    struct worker *worker = &instance->worker;
    TRY(member_await(&worker->member, &worker->has_geometry, interrupt, error));
    hosted_scheduler_note_assembly(&instance->scheduler);
    TRY(start_deputy(instance, error));
    struct joining joining = {&worker->member, interrupt};
    lock(worker);
    enum status status =
        worker_make_local(worker, (struct interrupt){check_joining, &joining}, error);
    unlock(worker);
    TRY(status);
    if (worker->runtime.local)
        TRY(local_meet(worker->runtime.local, error));
    lock(worker);
    status = worker_open_job(worker, error);
    unlock(worker);
    TRY(status);
    return take_latest_job(worker, interrupt, job, error);
}

static enum status start(struct instance *instance, char *const *environment,
                         struct interrupt interrupt, struct group **job, struct error *error)
{
    struct settings *settings = &instance->settings;
    if (settings_read(settings, ROLE_WORKER, environment, error) != STATUS_OK) {
        notice_send(settings, ROLE_WORKER, error);
        return error->status;
    }
    if (settings_distributed(settings) || settings->local_size > 1) {
        if (settings->secret_from_store && settings->secret.size == 0)
            TRY(torch_store_agree_secret(settings, interrupt, error));
        TRY(hosted_scheduler_start(&instance->scheduler, settings, error));
    }
    TRY(worker_start(&instance->worker, settings, error));
    if (await_assembly(instance, interrupt, job, error) != STATUS_OK)
        return member_fail(&instance->worker.member, error);
    return STATUS_OK;
}

static void destroy(struct instance *instance)
{
    worker_stop(&instance->worker);
    close_device(instance->worker.runtime.device_state);
    allocator_close(&instance->allocator);
    deputy_stop(&instance->deputy);
    member_close(&instance->worker.member);
    hosted_scheduler_stop(&instance->scheduler);
    free(instance);
}

enum status context_open(char *const *environment, struct interrupt interrupt, struct group **job,
                         struct error *error)
{
    struct instance *instance = calloc(1, sizeof *instance);
    if (!instance)
        return FAIL_MEMORY(error, "the context");
    instance->allocator = ALLOCATOR_INIT;
    *job = NULL;
    enum status status = start(instance, environment, interrupt, job, error);
    if (status != STATUS_OK)
        destroy(instance);
    return status;
}

/* Gives the job's ranks for those of `parent`. `seen` has a zero for each of those. */
static enum status translate_ranks(const struct roster *parent, const int *ranks, int count,
                                   uint32_t *seen, uint32_t *translated, struct error *error)
{
    int size = (int)roster_worker_count(parent);
    for (int i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= size)
            return FAIL(error, STATUS_ARGUMENT,
                        "a group was given rank %d, but ranks go from 0 to %d", ranks[i], size - 1);
        if (seen[ranks[i]]++)
            return FAIL(error, STATUS_ARGUMENT, "a group was given rank %d twice", ranks[i]);
        translated[i] = parent->nodes[ranks[i]].index;
    }
    if (!seen[parent->self])
        return FAIL(error, STATUS_ARGUMENT,
                    "rank %u is not among the group's ranks; only its members make it",
                    parent->self);
    return STATUS_OK;
}

enum status context_open_group(struct group *parent, const int *ranks, int count, const char *name,
                               double stall_timeout, struct group **group, struct error *error)
{
    struct worker *worker = &instance_of(parent)->worker;
    uint32_t size = roster_worker_count(parent->info.roster);
    if (roster_worker_count(worker->generations.callers_job->info.roster) > MAX_GROUPED_RANKS)
        return FAIL(error, STATUS_UNSUPPORTED, "only a job of up to %d ranks can have groups",
                    MAX_GROUPED_RANKS);
    uint32_t *seen = calloc(2 * (size_t)size, sizeof *seen);
    if (!seen)
        return FAIL_MEMORY(error, "a group");
    struct group *added = NULL;
    enum status status =
        translate_ranks(parent->info.roster, ranks, count, seen, seen + size, error);
    if (status == STATUS_OK) {
        lock(worker);
        status = worker_add_group(worker, seen + size, (uint32_t)count, name, stall_timeout, &added,
                                  error);
        unlock(worker);
    }
    free(seen);
    TRY(status);
    TRY(member_await(&worker->member, &added->is_open, (struct interrupt){0}, error));
    *group = added;
    return STATUS_OK;
}

/* A regrouping is no reason not to leave. */
static enum status drain(struct group *group, struct error *error)
{
    enum status status = intake_drain(&group->pipeline.intake, error);
    return status == STATUS_REGROUPED ? STATUS_OK : status;
}

static enum status close_group(struct worker *worker, struct group *group, struct error *error)
{
    intake_announce_leaving(&group->pipeline.intake);
    enum status status = drain(group, error);
    lock(worker);
    worker_leave_group(worker, group);
    unlock(worker);
    return status;
}

/* The progress thread frees only groups that are leaving. */
static struct group *first_group_in_use(const struct worker *worker)
{
    lock(worker);
    struct group *group = worker->generations.callers_job->newer;
    while (group && (group->is_leaving || !group->is_open))
        group = group->newer;
    unlock(worker);
    return group;
}

/* A worker stays until all have finished, because its engines and its sequencers serve the others.
 * It tells every group before it waits for any, so that a rank which has gone on hears of it. */
static enum status leave_job(struct worker *worker, struct error *error)
{
    struct group *job = worker->generations.callers_job;
    assert(job);
    lock(worker);
    for (struct group *group = job; group; group = group->newer) {
        if (group->is_open)
            intake_announce_leaving(&group->pipeline.intake);
    }
    unlock(worker);
    for (struct group *group; (group = first_group_in_use(worker));)
        TRY(close_group(worker, group, error));
    TRY(drain(job, error));
    lock(worker);
    generations_finish(worker);
    unlock(worker);
    return member_await_end(&worker->member, (struct interrupt){0}, error);
}

enum status context_close(struct group *group, struct error *error)
{
    struct instance *instance = instance_of(group);
    if (!group_is_job(&group->info))
        return close_group(&instance->worker, group, error);
    enum status status = leave_job(&instance->worker, error);
    destroy(instance);
    return status;
}

static enum status check_is_job(const struct group *group, struct error *error)
{
    if (!group_is_job(&group->info))
        return FAIL(error, STATUS_ARGUMENT, "this call takes the job's context, and not a group's");
    return STATUS_OK;
}

enum status context_commit(struct group *job, struct error *error)
{
    struct worker *worker = &instance_of(job)->worker;
    TRY(check_is_job(job, error));
    lock(worker);
    enum status status = generations_begin_commit(worker, error);
    unlock(worker);
    TRY(status);
    request_wait(worker->generations.commit.request, INFINITY, error);
    for (;; member_await(&worker->member, &worker->generations.is_agreed, (struct interrupt){0},
                         error)) {
        lock(worker);
        status = generations_test_commit(worker, error);
        unlock(worker);
        if (status != STATUS_PENDING)
            return status;
    }
}

enum status context_regroup(struct group **job, struct error *error)
{
    struct worker *worker = &instance_of(*job)->worker;
    TRY(check_is_job(*job, error));
    TRY(member_check(&worker->member, error));
    return take_latest_job(worker, (struct interrupt){0}, job, error);
}

enum status context_depart(struct group *job, struct error *error)
{
    struct instance *instance = instance_of(job);
    struct worker *worker = &instance->worker;
    TRY(check_is_job(job, error));
    if (job->info.roster->geometry.min_machines == 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "only a job with GRADSUM_MIN_WORKERS can go on without a machine");
    lock(worker);
    generations_depart(worker);
    unlock(worker);
    enum status status = member_await_end(&worker->member, (struct interrupt){0}, error);
    if (status == STATUS_OK)
        generations_fail(worker,
                         &(struct error){STATUS_ABORTED, .message = "this rank has left the job"});
    destroy(instance);
    return status;
}

enum status context_check(struct group *group, struct error *error)
{
    TRY(member_check(group->info.runtime->member, error));
    return intake_check(&group->pipeline.intake, error);
}

void context_abort(struct group *group, const char *cause)
{
    struct error error;
    error_set(&error, STATUS_ABORTED, "ended the job: %s", cause);
    member_fail(group->info.runtime->member, &error);
}

enum status context_check_unused(struct instance *instance, const void *memory, size_t bytes,
                                 struct error *error)
{
    enum status status = STATUS_OK;
    lock(&instance->worker);
    for (struct group *group = instance->worker.job; group && status == STATUS_OK;
         group = group->newer)
        status = intake_check_unused(&group->pipeline.intake, memory, bytes, error);
    unlock(&instance->worker);
    return status;
}

int gradsum_rank_in_pytorch_store(void)
{
    struct placement placement = {0};
    struct error ignored; /* PyTorch's store can place ranks that the variables alone cannot */
    char **environment = environment_trim(environ);
    placement_read(environment, &placement, &ignored);
    bool is_its_job =
        placement.size > 0 && placement.size == launcher_number(environment, "WORLD_SIZE");
    free(environment);
    return is_its_job ? (int)placement.rank : -1;
}
