/* gradsum doctor: what would stop or slow a job here, and what to do about it. */
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/cli.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/doctor/doctor.h"
#include "deploy/cli/plan/rates.h"

struct request {
    uint64_t bytes;
    bool host_only;
    uint64_t rate; /* 0 for the one that is found */
    int transport; /* likewise, if negative */
};

static struct request read_command_line(int argc, char **argv)
{
    struct request request = {.bytes = 64 * MIB, .transport = -1};
    const char *rate = NULL;
    const struct cli_option options[] = {
        {"bytes", CLI_SIZE, &request.bytes, "SIZE",
         .help = "What to send over each link (default 64M)"},
        {"host-only", CLI_FLAG, &request.host_only, .help = "Join no job, even if there is one"},
        {"rate", CLI_TEXT, &rate, "RATE",
         .help = "Advise for a link of this rate, such as 25gbit (default: its own)"},
        {"transport", CLI_CHOICE, &request.transport, .help = "Likewise",
         .choices = transport_names},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum doctor",
        .usage = "[OPTION...]",
        .summary =
            "Checks this host's RDMA ports, limits and GPUs, and gives the remedy for each\n"
            "finding. It measures the memory and the cores, and advises a GRADSUM_WORKER_SHARE.\n"
            "As the command of a job's workers, it also times every link.\n"
            "It exits with 1 if a job with this environment would fail.",
        .example = "gradsum run --workers 2 --servers 1 -- gradsum doctor",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    if (request.bytes == 0)
        cli_refuse(&command, "--bytes must be at least 1");
    request.rate = rate ? rate_read(&command, "rate", rate) : 0;
    return request;
}

static enum role own_role(void)
{
    const char *role = getenv("DMLC_ROLE");
    if (role && strcasecmp(role, "server") == 0)
        return ROLE_SERVER;
    return role && strcasecmp(role, "scheduler") == 0 ? ROLE_SCHEDULER : ROLE_WORKER;
}

/* Returns how many findings would stop a job with these settings. */
static int examine_host(const struct settings *settings, const struct request *request)
{
    struct visit visit = {.settings = settings};
    doctor_check_host(&visit);
    if (request->rate > 0)
        visit.rate = request->rate;
    if (request->transport >= 0)
        visit.hardware.uses_rdma = request->transport;
    doctor_advise(&visit);
    return visit.problems;
}

int doctor_main(int argc, char **argv)
{
    struct request request = read_command_line(argc, argv);
    struct settings settings;
    struct error error;
    setvbuf(stdout, NULL, _IOLBF, 0);
    enum status status = settings_read(&settings, own_role(), environ, &error);
    int problems =
        status == STATUS_OK && settings.local_rank == 0 ? examine_host(&settings, &request) : 0;

    /* A host with problems joins too, so that the others are not left waiting for it. */
    if (status == STATUS_OK && own_role() == ROLE_WORKER && settings_distributed(&settings) &&
        !request.host_only)
        status = doctor_time_links(request.bytes, &error);
    if (status != STATUS_OK)
        log_error("%s", error.message);
    return status != STATUS_OK || problems > 0;
}
