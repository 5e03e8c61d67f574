/* gradsum hosts: shows how a host file is read. gradsum compare reads host files through it. */
#include <stdio.h>
#include <stdlib.h>

#include "common/base/cli.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/ssh/hostfile.h"

int hosts_main(int argc, char **argv)
{
    static const struct cli_command command = {
        .name = "gradsum hosts",
        .usage = "FILE",
        .summary = "Prints a host file as gradsum reads it: HOST [slots=N] [port=N] on each line.",
        .example = "gradsum hosts workers",
        .takes_words = true,
    };
    int at = cli_parse(&command, argc, argv);
    if (at != argc - 1)
        cli_refuse(&command, "give one host file");
    struct hosts hosts = {0};
    struct error error;
    enum status status = hostfile_read(argv[at], MAX_MACHINES, &hosts, &error);
    if (status != STATUS_OK)
        log_error("%s", error.message);
    for (int i = 0; status == STATUS_OK && i < hosts.count; i++) {
        fputs(hosts.items[i].login, stdout);
        if (hosts.items[i].slots)
            printf(" slots=%d", hosts.items[i].slots);
        if (hosts.items[i].port)
            printf(" port=%d", hosts.items[i].port);
        putchar('\n');
    }
    free(hosts.items);
    return status == STATUS_OK ? 0 : 2;
}
