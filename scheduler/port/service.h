/* Runs a scheduler on a ZeroMQ socket and the real clock. For one thread at a time. */
#pragma once

#include "common/base/thread.h"
#include "common/control/message.h"
#include "common/settings/settings.h"
#include "scheduler/own_worker.h"

struct service;

/* Listens where the job's nodes will look for their scheduler. If it `waits`, an earlier
 * attempt has a few seconds to give the address up. */
enum status service_open(const struct settings *settings, bool waits, struct service **created,
                         struct error *error);

/* Takes over `fd`, which is listening. */
enum status service_open_deputy(const struct settings *settings, int fd, struct own_worker own,
                                struct service **created, struct error *error);

/* For one in a worker. Told to `stop`, it leaves a running job to the next deputy. */
void service_host(struct service *service, struct interrupt stop);

/* Returns the job's verdict, once the nodes have been told. */
enum status service_run(struct service *service, struct interrupt stop, struct error *error);

/* Runs one attempt after another. It fails if `stop` cuts one short, but not between two. */
enum status service_persist(struct service *service, struct interrupt stop, struct error *error);

void service_close(struct service *service);
