/* gradsum-scheduler: the scheduler on a TCP port. */
#include <string.h>

#include "common/base/daemon.h"
#include "common/net/socket.h"
#include "scheduler/service.h"

static enum status schedule(const struct settings *settings, struct interrupt stop,
                            struct error *error)
{
    /* A name may stand for a service in front of this host, or resolve to loopback only here. */
    const char *host = settings->scheduler_host;
    if (strcmp(host, "localhost") == 0)
        host = "127.0.0.1";
    else if (settings->kubernetes || !address_is_numeric(host))
        host = strchr(host, ':') ? "::" : "*";

    char endpoint[ENDPOINT_SIZE];
    struct service *service = NULL;
    endpoint_for_tcp(endpoint, host, settings->scheduler_port);
    TRY(service_open(settings, endpoint, &service, error));
    enum status status = service_run(service, stop, error);
    service_close(service);
    return status;
}

int main(int argc, char **argv)
{
    static const struct cli_command command = {
        .name = "gradsum-scheduler",
        .usage = "",
        .summary = "Assembles a job, watches over its nodes, and exits when the job ends.\n"
                   "The environment configures it; see settings.md.",
        .example = "DMLC_NUM_WORKER=4 DMLC_NUM_SERVER=2 DMLC_PS_ROOT_URI=node0 "
                   "DMLC_PS_ROOT_PORT=9000 gradsum-scheduler",
    };
    return daemon_main(&command, ROLE_SCHEDULER, schedule, argc, argv);
}
