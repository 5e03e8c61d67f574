#include "scheduler/port/hosted.h"

#include <errno.h>
#include <poll.h>

#include "common/base/clock.h"
#include "common/launch/registry.h"
#include "common/net/socket.h"

/* DMLC_ROLE is the mark of a launch that has daemons, and one of them may be about to appear. */
static const double seconds_for_daemon = 5;
static const int retry_ms = 100;

static enum status check_dismissed(void *owner, struct error *error)
{
    const struct hosted_scheduler *hosted = owner;
    return hosted->dismissed ? FAIL(error, STATUS_ABORTED, "ended with the worker that hosted it")
                             : STATUS_OK;
}

/* It keeps trying, since the name may resolve late, or an earlier attempt may hold the port. No
 * try waits: if another worker has just taken the address, this one would get it after the job. */
static void stand_by(struct hosted_scheduler *hosted)
{
    const struct settings *settings = hosted->settings;
    double not_before = clock_now() + (settings->role == SETTING_UNSET ? 0 : seconds_for_daemon);
    struct error ignored;
    for (; !hosted->dismissed && !hosted->job_has_assembled; poll(NULL, 0, retry_ms)) {
        if (clock_now() >= not_before &&
            address_is_vacant(settings->scheduler_host, settings->scheduler_port) &&
            service_open(settings, false, &hosted->service, &ignored) == STATUS_OK)
            return;
    }
}

/* A launcher's job has an address and a secret that its user never saw. */
static void serve(struct hosted_scheduler *hosted)
{
    bool is_listed = hosted->settings->job_name[0];
    if (is_listed)
        registry_publish(hosted->settings, (char *[]){program_invocation_short_name, NULL},
                         LOG_INFO);
    service_host(hosted->service, (struct interrupt){check_dismissed, hosted});
    if (is_listed)
        registry_withdraw();
}

static void *run(void *argument)
{
    struct hosted_scheduler *hosted = argument;
    if (!hosted->service)
        stand_by(hosted);
    if (hosted->service)
        serve(hosted);
    return NULL;
}

enum status hosted_scheduler_start(struct hosted_scheduler *hosted, const struct settings *settings,
                                   struct error *error)
{
    hosted->settings = settings;
    if (settings_hosts_scheduler(settings)) {
        /* A replacement for worker 0 may be on another host, or find the address in use. */
        enum status status = service_open(settings, true, &hosted->service, error);
        if (status != STATUS_OK && settings->min_machines != SETTING_UNSET &&
            settings->machine_count > 1)
            log_warning("%s; looking for a job that is running already", error->message);
        else
            TRY(status);
    } else if (settings->hosting != HOSTING_AUTO || settings->local_rank != 0) {
        return STATUS_OK;
    }
    TRY(thread_start(&hosted->thread, "gradsum-sched", run, hosted, error));
    hosted->has_thread = true;
    return STATUS_OK;
}

void hosted_scheduler_stop(struct hosted_scheduler *hosted)
{
    hosted->dismissed = true;
    if (hosted->has_thread)
        pthread_join(hosted->thread, NULL);
    service_close(hosted->service);
}
