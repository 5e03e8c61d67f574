#include "worker/lib/intake/intake.h"

#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/control/describe.h"
#include "common/sum/sum.h"

void intake_init(struct intake *intake, const struct group_info *group, struct task *task)
{
    *intake =
        (struct intake){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, group, .task = task};
}

void intake_free(struct intake *intake)
{
    tdestroy(intake->names, free);
}

static struct member *member_of(const struct intake *intake)
{
    return intake->group->runtime->member;
}

static void wake(const struct intake *intake)
{
    loop_post(intake->group->loop, intake->task);
}

static int compare_names(const void *one, const void *other)
{
    return strcmp(one, other);
}

static struct name *find_name(const struct intake *intake, const char *text)
{
    struct name **found = tfind(text, &intake->names, compare_names);
    return found ? *found : NULL;
}

static void describe_message(const struct intake *intake, const struct request *request, char *text,
                             size_t size)
{
    const struct message *message = request->messages;
    uint32_t peer = request->description.subject;
    snprintf(text, size, "the %s with tag %" PRId64 " %s %s", describe(&request->description).text,
             message->header.tag, message->is_send ? "to" : "from",
             peer == ANY_PEER ? "any rank" : intake->group->roster->nodes[peer].label);
}

static void describe_request(const struct intake *intake, const struct request *request, char *text,
                             size_t size)
{
    if (request_is_message(request))
        describe_message(intake, request, text, size);
    else if (request->name)
        snprintf(text, size, "the push_pull of \"%s\"", request->name->text);
    else
        snprintf(text, size, "collective %" PRIu64 ", %s", request->sequence + 1,
                 describe(&request->description).text);
}

static void describe_with_group(const struct intake *intake, const struct request *request,
                                char *text, size_t size)
{
    const struct group_info *group = intake->group;
    describe_request(intake, request, text, size);
    size_t used = strlen(text);
    if (group->name[0])
        snprintf(text + used, size - used, " in the group \"%s\"", group->name);
    else if (!group_is_job(group))
        snprintf(text + used, size - used, " in a group of %u ranks",
                 roster_worker_count(group->roster));
}

/* A rank that has left will never submit this request's counterpart. */
static enum status check_departures(const struct intake *intake, const struct request *request,
                                    struct error *error)
{
    const struct departure *departure = &intake->departures[request_order(request)];
    if (!departure->known || request_is_message(request) ||
        request->sequence < departure->submitted)
        return STATUS_OK;
    char text[REQUEST_TEXT_SIZE];
    describe_request(intake, request, text, sizeof text);
    return FAIL(error, STATUS_MISMATCH, "%s left %s after %" PRIu64 " %s, but %s went on to %s",
                departure->who, group_is_job(intake->group) ? "the job" : "it",
                departure->submitted, request->name ? "push_pulls" : "collectives",
                roster_own_label(intake->group->roster), text);
}

void intake_hear_departure(struct intake *intake, const Gs__Leaving *leaving)
{
    const uint64_t submitted[ORDER_COUNT] = {
        [ORDER_CALL] = leaving->collectives, [ORDER_PRIORITY] = leaving->push_pulls};
    pthread_mutex_lock(&intake->mutex);
    for (int order = 0; order < ORDER_COUNT; order++) {
        struct departure *departure = &intake->departures[order];
        if (departure->known && submitted[order] >= departure->submitted)
            continue;
        *departure = (struct departure){true, .submitted = submitted[order]};
        snprintf(departure->who, sizeof departure->who, "%s", leaving->who);
    }
    struct error error;
    const struct request *stranded = intake->oldest;
    while (stranded && check_departures(intake, stranded, &error) == STATUS_OK)
        stranded = stranded->newer;
    pthread_mutex_unlock(&intake->mutex);
    if (stranded)
        fault_report(intake->group->faults, &error);
}

void intake_hear_id(struct intake *intake, const Gs__TensorId *answer)
{
    pthread_mutex_lock(&intake->mutex);
    struct name *name = find_name(intake, answer->name);
    if (name && !name->has_id && answer->id < MAX_TENSORS) {
        name->has_id = true;
        name->id = answer->id;
        name->priority = answer->priority;
        wake(intake);
    }
    pthread_mutex_unlock(&intake->mutex);
}

bool intake_has_submitted(struct intake *intake, const Gs__StallQuery *query)
{
    pthread_mutex_lock(&intake->mutex);
    const struct name *name = find_name(intake, query->name);
    uint64_t uses = name ? name->uses : 0;
    bool has = query->ordinal <= (query->name[0] ? uses : intake->submitted[ORDER_CALL]);
    pthread_mutex_unlock(&intake->mutex);
    return has;
}

static enum status add_name(struct intake *intake, const struct request *request, const char *text,
                            int32_t priority, struct name **added, struct error *error)
{
    if (intake->name_count == MAX_TENSORS)
        return FAIL(error, STATUS_UNSUPPORTED, "\"%s\" is one more than the %d names of a job",
                    text, MAX_TENSORS);
    struct name *name = calloc(1, sizeof *name);
    if (name)
        memcpy(name->text, text, strlen(text) + 1);
    if (!name || !tsearch(name, &intake->names, compare_names)) {
        free(name);
        return FAIL_MEMORY(error, "a tensor's name");
    }
    name->description = request->description;
    name->wished_priority = name->priority = priority;
    if (!member_of(intake)->control) {
        name->has_id = true;
        name->id = intake->name_count;
    }
    intake->name_count++;
    name->older = intake->newest_name;
    intake->newest_name = name;
    *added = name;
    return STATUS_OK;
}

static enum status check_reuse(struct name *name, const struct request *request, int32_t priority,
                               struct error *error)
{
    if (name->in_flight)
        return FAIL(error, STATUS_ARGUMENT,
                    "\"%s\" is still in flight; wait for it before submitting it again",
                    name->text);
    if (memcmp(&name->description, &request->description, sizeof name->description) != 0)
        return FAIL(error, STATUS_ARGUMENT, "\"%s\" was first submitted as %s, and now as %s%s",
                    name->text, describe(&name->description).text,
                    describe(&request->description).text,
                    describe_shapes(&name->description, &request->description).text);
    if (priority != name->wished_priority && !name->warned) {
        name->warned = true;
        log_warning("\"%s\" keeps the priority of its first use, %d, instead of %d", name->text,
                    name->priority, priority);
    }
    return STATUS_OK;
}

/* Gives the request its name. `*is_new` if the scheduler has yet to hear of it. */
static enum status claim_name(struct intake *intake, struct request *request, const char *text,
                              int32_t priority, bool *is_new, struct error *error)
{
    struct name *name = find_name(intake, text);
    if (name)
        TRY(check_reuse(name, request, priority, error));
    else
        TRY(add_name(intake, request, text, priority, &name, error));
    *is_new = !name->has_id;
    name->in_flight = request;
    name->uses++;
    request->name = name;
    return STATUS_OK;
}

/* Under the lock. */
static void declare(const struct intake *intake, struct name *name)
{
    Gs__Declare message = GS__DECLARE__INIT;
    message.name = name->text;
    message.description =
        (ProtobufCBinaryData){sizeof name->description, (uint8_t *)&name->description};
    message.priority = name->priority;
    message.known_id = name->has_id ? name->id + 1 : 0;
    message.group = intake->group->id;
    member_send(member_of(intake), ENVELOPE(DECLARE, declare, &message));
}

/* A name counts by its text, since ids follow the order in which names reach the scheduler. */
static uint32_t rounding_key(const struct request *request)
{
    const struct name *name = request->name;
    uint64_t counted = name ? name->uses : request->sequence + 1;
    uint64_t key = scramble(request->use_count ? request->use_count : counted);
    for (const char *letter = name ? name->text : ""; *letter; letter++)
        key = scramble(key + (unsigned char)*letter);
    return (uint32_t)key;
}

static void enlist(struct intake *intake, struct request *request)
{
    request_hold(request);
    intake->group->runtime->counters.submitted++;
    if (member_of(intake)->settings->trace)
        request->times.submitted = clock_now();
    request->older = intake->newest;
    *(intake->newest ? &intake->newest->newer : &intake->oldest) = request;
    intake->newest = request;
    if (request_is_message(request)) {
        request_list_add(&intake->unready_messages, request);
        return;
    }
    request->sequence = intake->submitted[request_order(request)]++;
    if (wire_codec(request->description.wire)->is_random)
        request->key = rounding_key(request);
    request_list_add(&intake->unready[request_order(request)], request);
}

enum status intake_submit(struct intake *intake, struct request *request, const char *name,
                          int32_t priority, struct error *error)
{
    bool is_new = false;
    pthread_mutex_lock(&intake->mutex);
    enum status status = intake->failure.status;
    if (status != STATUS_OK)
        *error = intake->failure;
    else if (name)
        status = claim_name(intake, request, name, priority, &is_new, error);
    if (status != STATUS_OK) {
        pthread_mutex_unlock(&intake->mutex);
        return status;
    }
    enlist(intake, request);
    bool stranded = check_departures(intake, request, error) != STATUS_OK;
    if (is_new)
        declare(intake, request->name);
    pthread_mutex_unlock(&intake->mutex);

    /* After the unlock, or the progress thread would wake only to wait for it. */
    wake(intake);
    if (stranded)
        fault_report(intake->group->faults, error);
    return STATUS_OK;
}

static enum status test_input(const struct request *request, struct error *error)
{
    if (!request->ticket)
        return STATUS_OK;
    return request->stage->ops->test_input(request->stage, request->ticket, error);
}

/* They start in call order, and after the end of any earlier one that uses the same memory. */
static enum status take_collectives(struct intake *intake, struct request_list *ready,
                                    struct error *error)
{
    struct request_list *unready = &intake->unready[ORDER_CALL];
    while (unready->first) {
        enum status status = claims_take(&intake->claims, &unready->first->claim, error);
        intake->awaits_claim = status == STATUS_PENDING;
        if (intake->awaits_claim)
            break;
        TRY(status);
        TRY(test_input(unready->first, error));
        request_list_add(ready, request_list_take(unready, NULL));
    }
    return STATUS_OK;
}

/* A named tensor need not wait for those before it. */
static enum status take_named(struct request_list *unready, struct request_list *ready,
                              struct error *error)
{
    enum status overall = STATUS_OK;
    struct request *before = NULL;
    for (struct request *request; (request = before ? before->next : unready->first);) {
        if (!request->name->has_id) {
            before = request;
            continue;
        }
        enum status status = test_input(request, error);
        if (status == STATUS_OK) {
            request->description.subject = request->name->id;
            request_list_add(ready, request_list_take(unready, before));
        } else if (status == STATUS_PENDING) {
            overall = STATUS_PENDING;
            before = request;
        } else {
            return status;
        }
    }
    return overall;
}

/* They are posted in the caller's order, by which they are matched. */
static enum status take_messages(struct request_list *unready, struct request_list *ready,
                                 struct error *error)
{
    while (unready->first) {
        TRY(test_input(unready->first, error));
        request_list_add(ready, request_list_take(unready, NULL));
    }
    return STATUS_OK;
}

static bool may_go_on(enum status status, bool *waits)
{
    *waits |= status == STATUS_PENDING;
    return status == STATUS_OK || status == STATUS_PENDING;
}

enum status intake_take_ready(struct intake *intake, struct request_list *ready,
                              struct error *error)
{
    bool waits = false;
    pthread_mutex_lock(&intake->mutex);
    bool is_sound = may_go_on(take_collectives(intake, ready, error), &waits) &&
                    may_go_on(take_named(&intake->unready[ORDER_PRIORITY], ready, error), &waits) &&
                    may_go_on(take_messages(&intake->unready_messages, ready, error), &waits);
    pthread_mutex_unlock(&intake->mutex);
    if (!is_sound)
        return error->status;
    return waits ? STATUS_PENDING : STATUS_OK;
}

static void free_name(const struct request *request)
{
    if (request->name && request->name->in_flight == request)
        request->name->in_flight = NULL;
}

enum status intake_seal(struct intake *intake, struct request *request, struct error *error)
{
    if (!request->stage->leave_is_certain)
        return STATUS_OK;
    pthread_mutex_lock(&intake->mutex);
    free_name(request);
    pthread_mutex_unlock(&intake->mutex);
    return request_seal(request, error);
}

void intake_finish(struct intake *intake, struct request *request, const struct error *failure)
{
    pthread_mutex_lock(&intake->mutex);
    *(request->older ? &request->older->newer : &intake->oldest) = request->newer;
    *(request->newer ? &request->newer->older : &intake->newest) = request->older;
    intake->retired_count++;
    free_name(request);
    claims_drop(&intake->claims, &request->claim);
    if (intake->awaits_claim && !failure)
        wake(intake);
    if (!intake->oldest)
        pthread_cond_broadcast(&intake->drained);
    pthread_mutex_unlock(&intake->mutex);
    request_finish(request, failure);
    request_release(request);
}

static bool lies_in(const void *pointer, const void *memory, size_t bytes)
{
    return (uintptr_t)pointer - (uintptr_t)memory < bytes;
}

enum status intake_check_unused(struct intake *intake, const void *memory, size_t bytes,
                                struct error *error)
{
    char text[REQUEST_TEXT_SIZE];
    pthread_mutex_lock(&intake->mutex);
    const struct request *user = intake->oldest;
    while (user && !lies_in(user->input, memory, bytes) && !lies_in(user->output, memory, bytes))
        user = user->newer;
    if (user)
        describe_with_group(intake, user, text, sizeof text);
    pthread_mutex_unlock(&intake->mutex);
    if (user)
        return FAIL(error, STATUS_ARGUMENT, "%p is still in use by %s; wait for that first", memory,
                    text);
    return STATUS_OK;
}

enum status intake_check(struct intake *intake, struct error *error)
{
    pthread_mutex_lock(&intake->mutex);
    enum status status = intake->failure.status;
    if (status != STATUS_OK)
        *error = intake->failure;
    pthread_mutex_unlock(&intake->mutex);
    return status;
}

/* Once the failure is set, it does not change and no request is added. */
void intake_fail(struct intake *intake, const struct error *failure)
{
    pthread_mutex_lock(&intake->mutex);
    intake->failure = *failure;
    pthread_mutex_unlock(&intake->mutex);
    for (struct request *request = intake->oldest, *newer; request; request = newer) {
        newer = request->newer;
        intake_finish(intake, request, &intake->failure);
    }
}

static const struct request *awaited(const struct intake *intake)
{
    const struct request *request = intake->oldest;
    while (request && request_is_message(request))
        request = request->newer;
    return request ? request : intake->oldest;
}

static struct progress progress_of(const struct intake *intake, const struct request *request)
{
    struct progress progress = {request_order(request), request->sequence, request->next_partition};
    if (request_is_message(request))
        progress = (struct progress){ORDER_COUNT, intake->retired_count, 0};
    for (uint32_t i = 0; i < request->message_count; i++)
        progress.steps += request->messages[i].arrived;
    return progress;
}

bool intake_describe_oldest(struct intake *intake, struct progress *progress, char *text,
                            size_t size)
{
    pthread_mutex_lock(&intake->mutex);
    const struct request *oldest = awaited(intake);
    if (oldest) {
        *progress = progress_of(intake, oldest);
        describe_with_group(intake, oldest, text, size);
    }
    pthread_mutex_unlock(&intake->mutex);
    return oldest != NULL;
}

/* The complaint about a message names the peer already. */
void intake_report_stall(struct intake *intake, const char *complaint, bool gives_up)
{
    Gs__Stall stall = GS__STALL__INIT;
    stall.complaint = (char *)complaint;
    stall.gives_up = gives_up;
    stall.group = intake->group->id;
    pthread_mutex_lock(&intake->mutex);
    const struct request *oldest = awaited(intake);
    stall.name = oldest->name ? oldest->name->text : "";
    stall.ordinal = oldest->name ? oldest->name->uses : oldest->sequence + 1;
    pthread_mutex_unlock(&intake->mutex);
    if (member_of(intake)->control && !request_is_message(oldest))
        member_send(member_of(intake), ENVELOPE(STALL, stall, &stall));
    else if (gives_up)
        FAULT(member_of(intake)->mesh.faults, STATUS_TIMEOUT, "%s", complaint);
}

static void send_leaving(const struct intake *intake)
{
    Gs__Leaving leaving = GS__LEAVING__INIT;
    leaving.group = intake->group->id;
    leaving.collectives = intake->submitted[ORDER_CALL];
    leaving.push_pulls = intake->submitted[ORDER_PRIORITY];
    member_send(member_of(intake), ENVELOPE(LEAVING, leaving, &leaving));
}

void intake_announce_leaving(struct intake *intake)
{
    if (!atomic_exchange(&intake->has_left, true))
        send_leaving(intake);
}

void intake_restate(struct intake *intake)
{
    pthread_mutex_lock(&intake->mutex);
    for (struct name *name = intake->newest_name; name; name = name->older)
        declare(intake, name);
    if (intake->has_left)
        send_leaving(intake);
    pthread_mutex_unlock(&intake->mutex);
}

bool intake_is_closed(struct intake *intake)
{
    pthread_mutex_lock(&intake->mutex);
    bool is_closed = intake->has_left && !intake->unready_messages.first;
    pthread_mutex_unlock(&intake->mutex);
    return is_closed;
}

enum status intake_drain(struct intake *intake, struct error *error)
{
    /* A request finishes, or fails with the job; at the latest when it has stalled for too long. */
    pthread_mutex_lock(&intake->mutex);
    while (intake->oldest)
        pthread_cond_wait(&intake->drained, &intake->mutex);
    *error = intake->failure;
    pthread_mutex_unlock(&intake->mutex);
    return error->status;
}
