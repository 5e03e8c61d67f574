#include "scheduler/port/deputy.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static enum status check_dismissed(void *owner, struct error *error)
{
    const struct deputy *deputy = owner;
    return deputy->is_dismissed
               ? FAIL(error, STATUS_ABORTED, "ended with the worker that hosted it")
               : STATUS_OK;
}

static void *run(void *argument)
{
    struct deputy *deputy = argument;
    struct pollfd sources[] = {{deputy->fd, .events = POLLIN}, {deputy->wake_fd, .events = POLLIN}};
    while (poll(sources, COUNT_OF(sources), -1) < 0)
        continue;
    struct service *service = NULL;
    struct error error; /* of a verdict, this process hears as every other does */
    if (deputy->is_dismissed)
        close(deputy->fd);
    else if (service_open_deputy(deputy->settings, deputy->fd, deputy->own, &service, &error) ==
             STATUS_OK)
        service_host(service, (struct interrupt){check_dismissed, deputy});
    else
        log_warning("this worker cannot take over as the scheduler: %s", error.message);
    service_close(service);
    return NULL;
}

enum status deputy_start(struct deputy *deputy, const struct settings *settings, int fd,
                         struct own_worker own, struct error *error)
{
    *deputy = (struct deputy){settings, own, fd, .wake_fd = eventfd(0, EFD_CLOEXEC)};
    enum status status = deputy->wake_fd < 0
                             ? FAIL_ERRNO(error, "cannot start the deputy scheduler")
                             : thread_start(&deputy->thread, "gradsum-sched", run, deputy, error);
    deputy->has_thread = status == STATUS_OK;
    if (!deputy->has_thread) {
        close(fd);
        close(deputy->wake_fd);
    }
    return status;
}

void deputy_stop(struct deputy *deputy)
{
    if (!deputy->has_thread)
        return;
    deputy->is_dismissed = true;
    eventfd_write(deputy->wake_fd, 1);
    pthread_join(deputy->thread, NULL);
    close(deputy->wake_fd);
}
