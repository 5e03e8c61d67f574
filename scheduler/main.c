/* gradsum-scheduler: the scheduler on a TCP port. */
#include "common/node/daemon.h"
#include "scheduler/port/service.h"

static enum status schedule(const struct settings *settings, struct interrupt stop,
                            struct error *error)
{
    struct service *service = NULL;
    TRY(service_open(settings, true, &service, error));
    enum status status = service_run(service, stop, error);
    service_close(service);
    return status;
}

static enum status persist(const struct settings *settings, struct interrupt stop,
                           struct error *error)
{
    struct service *service = NULL;
    TRY(service_open(settings, true, &service, error));
    enum status status = service_persist(service, stop, error);
    service_close(service);
    return status;
}

int main(int argc, char **argv)
{
    static const struct cli_command command = {
        .name = "gradsum-scheduler",
        .usage = "[--persist]",
        .summary = "Assembles a job, watches over its nodes, and exits when the job ends.\n"
                   "The environment configures it; see docs/reference/settings.md.",
        .example = "DMLC_NUM_WORKER=4 DMLC_NUM_SERVER=2 DMLC_PS_ROOT_URI=node0 "
                   "DMLC_PS_ROOT_PORT=9000 gradsum-scheduler",
    };
    return daemon_main(&(struct daemon){ROLE_SCHEDULER, command, schedule, persist}, argc, argv);
}
