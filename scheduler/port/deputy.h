/* A machine's deputy scheduler, on a thread of its local rank 0. Until somebody calls at its port,
 * it costs that thread and no more. */
#pragma once

#include <stdatomic.h>

#include "scheduler/port/service.h"

/* Zero it first. */
struct deputy {
    const struct settings *settings;
    struct own_worker own;
    int fd, wake_fd;
    pthread_t thread;
    bool has_thread;
    atomic_bool is_dismissed;
};

/* Takes over `fd`, which listens at the port that the worker has told the job. */
enum status deputy_start(struct deputy *deputy, const struct settings *settings, int fd,
                         struct own_worker own, struct error *error);
void deputy_stop(struct deputy *deputy);
