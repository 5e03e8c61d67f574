#include "common/node/daemon.h"

#include <unistd.h>

#include "common/node/notice.h"

struct latch {
    struct interrupt signals;
    struct error first;
};

static enum status check_latch(void *owner, struct error *error)
{
    struct latch *latch = owner;
    if (latch->first.status == STATUS_OK &&
        interrupt_check(latch->signals, &latch->first) == STATUS_OK)
        return STATUS_OK;
    *error = latch->first;
    return error->status;
}

static bool asks_to_persist(struct cli_command command, int argc, char **argv)
{
    bool persists = false;
    const struct cli_option options[] = {
        {"persist", CLI_FLAG, &persists,
         .help = "Serve one attempt after another, until signalled"},
        {0},
    };
    command.options = options;
    cli_parse(&command, argc, argv);
    return persists;
}

int daemon_main(const struct daemon *daemon, int argc, char **argv)
{
    bool persists = asks_to_persist(daemon->command, argc, argv);
    struct settings settings;
    struct error error;
    if (settings_read(&settings, daemon->role, environ, &error) != STATUS_OK) {
        log_line(LOG_FATAL, "%s", error.message);
        notice_send(&settings, daemon->role, &error);
        return 2;
    }
    if (!settings_distributed(&settings)) {
        log_warning("%s has nothing to do, since DMLC_NUM_WORKER is 1; to send one machine's "
                    "tensors through servers, set BYTEPS_FORCE_DISTRIBUTED=1 for every role",
                    daemon->command.name);
        return 0;
    }
    if (persists)
        settings.restart_count = SETTING_UNSET;
    struct latch latch = {.signals = interrupt_on_signals()};
    daemon_run *run = persists ? daemon->persist : daemon->serve_once;
    if (run(&settings, (struct interrupt){check_latch, &latch}, &error) != STATUS_OK) {
        log_line(LOG_FATAL, "%s", error.message);
        return 1;
    }
    return 0;
}
