#include "common/node/daemon.h"

#include <unistd.h>

#include "common/node/notice.h"

int daemon_main(const struct cli_command *command, enum role role, daemon_run *run, int argc,
                char **argv)
{
    cli_parse(command, argc, argv);
    struct settings settings;
    struct error error;
    if (settings_read(&settings, role, environ, &error) != STATUS_OK) {
        log_line(LOG_FATAL, "%s", error.message);
        notice_send(&settings, role, &error);
        return 2;
    }
    if (!settings_distributed(&settings)) {
        log_warning("%s has nothing to do, since DMLC_NUM_WORKER is 1; to send one machine's "
                    "tensors through servers, set BYTEPS_FORCE_DISTRIBUTED=1 for every role",
                    command->name);
        return 0;
    }
    if (run(&settings, interrupt_on_signals(), &error) != STATUS_OK) {
        log_line(LOG_FATAL, "%s", error.message);
        return 1;
    }
    return 0;
}
