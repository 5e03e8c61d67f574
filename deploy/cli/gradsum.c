/* gradsum: starts jobs. */
#include <string.h>

#include "common/base/cli.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/ssh/bootstrap.h"

static const struct cli_command command = {
    .name = "gradsum",
    .usage = "COMMAND [ARGUMENT...]",
    .summary = "Starts training jobs that sum their gradients through CPU servers.\n"
               "\n"
               "Commands, each with a --help of its own:\n"
               "  run      Run a whole job, on this machine or through ssh\n"
               "  hosts    Show how a host file is read\n"
               "  launch   Become a worker, a server or the scheduler, as DMLC_ROLE says\n"
               "  status   Show a running job, and which rank the others are waiting for\n"
               "  trace    Merge the ranks' traces into one, for Perfetto\n"
               "  plan     Predict a step's time, its limit, and the spare servers worth having\n"
               "  compare  Train over allreduce libraries and over gradsum, and plot the speeds\n"
               "  doctor   Check this host's devices, limits and speed, and a job's links",
    .example = "gradsum run --workers 4 --servers 2 -- gradsum-bench --bytes 64M",
    .takes_words = true,
};

int main(int argc, char **argv)
{
    int at = cli_parse(&command, argc, argv);
    if (at == argc)
        cli_refuse(&command,
                   "give a command: run, hosts, launch, status, trace, plan, compare or doctor");
    if (strcmp(argv[at], "run") == 0)
        return run_main(argc - at, argv + at);
    if (strcmp(argv[at], "hosts") == 0)
        return hosts_main(argc - at, argv + at);
    if (strcmp(argv[at], "launch") == 0)
        return launch_main("gradsum launch", argc - at, argv + at);
    if (strcmp(argv[at], "status") == 0)
        return status_main(argc - at, argv + at);
    if (strcmp(argv[at], "trace") == 0)
        return trace_main(argc - at, argv + at);
    if (strcmp(argv[at], "plan") == 0)
        return plan_main(argc - at, argv + at);
    if (strcmp(argv[at], "compare") == 0)
        return compare_main(argc - at, argv + at);
    if (strcmp(argv[at], "doctor") == 0)
        return doctor_main(argc - at, argv + at);
    if (strcmp(argv[at], BOOTSTRAP_COMMAND) == 0)
        return bootstrap_main(argc - at, argv + at);
    cli_refuse(&command,
               "unknown command '%s'; there are run, hosts, launch, status, trace, plan, compare "
               "and doctor",
               argv[at]);
}
