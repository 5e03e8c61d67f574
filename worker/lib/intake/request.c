#include "worker/lib/intake/request.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/thread.h"
#include "common/net/loop.h"

void request_list_add(struct request_list *list, struct request *request)
{
    request->next = NULL;
    *(list->last ? &list->last->next : &list->first) = request;
    list->last = request;
}

struct request *request_list_take(struct request_list *list, struct request *before)
{
    struct request **link = before ? &before->next : &list->first;
    struct request *request = *link;
    if (!request)
        return NULL;
    *link = request->next;
    if (list->last == request)
        list->last = before;
    return request;
}

struct request *request_create(void)
{
    struct request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    *request = (struct request){
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .status = STATUS_PENDING,
        .holders = 1,
    };
    condition_init(&request->changed);
    return request;
}

void request_hold(struct request *request)
{
    request->holders++;
}

static void drop_ticket(struct request *request, bool has_succeeded)
{
    if (request->ticket)
        request->stage->ops->release(request->ticket, has_succeeded);
    request->ticket = NULL;
}

void request_release(struct request *request)
{
    if (--request->holders > 0)
        return;
    drop_ticket(request, false);
    free(request->messages);
    free(request->cause);
    free(request);
}

enum status request_seal(struct request *request, struct error *error)
{
    TRY(request->stage->ops->seal(request->stage, request->ticket, error));
    pthread_mutex_lock(&request->mutex);
    request->sealed = true;
    pthread_mutex_unlock(&request->mutex);
    pthread_cond_broadcast(&request->changed);
    return STATUS_OK;
}

void request_finish(struct request *request, const struct error *failure)
{
    pthread_mutex_lock(&request->mutex);
    drop_ticket(request, !failure);
    request->status = failure ? failure->status : STATUS_OK;
    request->cause = failure ? strdup(failure->message) : NULL;
    pthread_mutex_unlock(&request->mutex);
    pthread_cond_broadcast(&request->changed);
}

static enum status outcome(const struct request *request, struct error *error)
{
    if (request->status != STATUS_OK && request->status != STATUS_PENDING)
        error_set(error, request->status, "%s", request->cause ? request->cause : "the job failed");
    return request->status;
}

enum status request_wait(struct request *request, double seconds, struct error *error)
{
    double began = clock_now(), deadline = began + seconds;
    while (request->is_polled && request->status == STATUS_PENDING &&
           clock_now() - began < fmin(seconds, LINGER_SECONDS))
        sched_yield();
    pthread_mutex_lock(&request->mutex);
    while (request->status == STATUS_PENDING && seconds > 0 &&
           condition_wait_until(&request->changed, &request->mutex, deadline))
        continue;
    enum status status = outcome(request, error);
    pthread_mutex_unlock(&request->mutex);
    return status;
}

static void ask_to_run_ahead(const struct request *request, void *stream)
{
    struct stream_waits *waits = request->waits;
    waits->stream = stream;
    for (uint64_t count = waits->count;
         count <= request->sequence &&
         !atomic_compare_exchange_weak(&waits->count, &count, request->sequence + 1);)
        continue;
    loop_post(waits->loop, waits->task);
}

enum status request_stream_wait(struct request *request, void *stream, struct error *error)
{
    if (request->is_awaited_on_host)
        return request_wait(request, INFINITY, error);
    pthread_mutex_lock(&request->mutex);
    if (request->status == STATUS_PENDING && !request->sealed && request->waits)
        ask_to_run_ahead(request, stream);
    while (request->status == STATUS_PENDING &&
           !(request->sealed && request->stage->ops->hold(request->ticket)))
        pthread_cond_wait(&request->changed, &request->mutex);
    enum status status = outcome(request, error);
    const struct stage_ops *ops = status == STATUS_PENDING ? request->stage->ops : NULL;
    struct ticket *ticket = request->ticket;
    pthread_mutex_unlock(&request->mutex);
    if (ops)
        status = ops->stream_wait(ticket, stream, error);
    return status == STATUS_PENDING ? request_wait(request, INFINITY, error) : status;
}
