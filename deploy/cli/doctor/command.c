/* gradsum doctor: what would stop or slow a job here, and what to do about it. */
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/cli.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/doctor/doctor.h"

struct request {
    uint64_t bytes;
    bool host_only;
};

static struct request read_command_line(int argc, char **argv)
{
    struct request request = {.bytes = 64 * MIB};
    const struct cli_option options[] = {
        {"bytes", CLI_SIZE, &request.bytes, "SIZE",
         .help = "What to send over each link (default 64M)"},
        {"host-only", CLI_FLAG, &request.host_only, .help = "Join no job, even if there is one"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum doctor",
        .usage = "[--bytes SIZE] [--host-only]",
        .summary = "Checks this host's RDMA ports, limits and GPUs, and gives the remedy for each\n"
                   "finding. As the command of a job's workers, it also times every link.\n"
                   "It exits with 1 if a job with this environment would fail.",
        .example = "gradsum run --workers 2 --servers 1 -- gradsum doctor",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    if (request.bytes == 0)
        cli_refuse(&command, "--bytes must be at least 1");
    return request;
}

static enum role own_role(void)
{
    const char *role = getenv("DMLC_ROLE");
    if (role && strcasecmp(role, "server") == 0)
        return ROLE_SERVER;
    return role && strcasecmp(role, "scheduler") == 0 ? ROLE_SCHEDULER : ROLE_WORKER;
}

int doctor_main(int argc, char **argv)
{
    struct request request = read_command_line(argc, argv);
    struct settings settings;
    struct error error;
    setvbuf(stdout, NULL, _IOLBF, 0);
    enum status status = settings_read(&settings, own_role(), environ, &error);
    int problems =
        status == STATUS_OK && settings.local_rank == 0 ? doctor_check_host(&settings) : 0;

    /* A host with problems joins too, so that the others are not left waiting for it. */
    if (status == STATUS_OK && own_role() == ROLE_WORKER && settings_distributed(&settings) &&
        !request.host_only)
        status = doctor_time_links(request.bytes, &error);
    if (status != STATUS_OK)
        log_error("%s", error.message);
    return status != STATUS_OK || problems > 0;
}
