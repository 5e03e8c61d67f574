/* gradsum-worker: starts and supervises the processes of one worker machine. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/cli.h"
#include "common/launch/gpus.h"
#include "common/launch/process.h"
#include "common/launch/registry.h"
#include "common/launch/standing.h"
#include "common/launch/supervisor.h"
#include "common/node/notice.h"
#include "common/settings/placement.h"
#include "common/settings/settings.h"
#include "worker/daemon/pinning.h"

static const int torchrun_port = 29500;

static const struct cli_command command = {
    .name = "gradsum-worker",
    .usage = "COMMAND [ARGUMENT...]",
    .summary = "Runs COMMAND once for each GPU of this machine, or BYTEPS_LOCAL_SIZE times, with\n"
               "its ranks in the environment. A single quoted string runs through a shell.\n"
               "When one process fails, the others are ended.",
    .example = "DMLC_NUM_WORKER=2 DMLC_WORKER_ID=0 DMLC_PS_ROOT_URI=host0 DMLC_PS_ROOT_PORT=9000 "
               "\\\n    gradsum-worker python3 train.py",
    .takes_words = true,
};

struct machine {
    struct settings settings;
    struct placement placement;
    struct gpus gpus;
    char **words;
    int standing_watch;
    enum standing *standing;
    int news_outlet; /* to `gradsum run`, or -1 */
};

static enum status read_machine(struct machine *machine, struct error *error)
{
    struct settings *settings = &machine->settings;
    process_trim_settings();
    TRY(placement_read(environ, &machine->placement, error));
    for (int i = 0; i < machine->placement.count; i++)
        putenv(machine->placement.entries[i]);
    TRY(settings_read_for_launcher(settings, environ, error));
    if (settings->pin || settings->local_size == SETTING_UNSET)
        gpus_find(&machine->gpus);
    if (settings->local_size == SETTING_UNSET)
        settings->local_size = gpus_process_count(&machine->gpus);
    if (settings->global_rank != SETTING_UNSET && settings->local_size > 1)
        return FAIL(error, STATUS_SETTING,
                    "BYTEPS_GLOBAL_RANK would give all %d processes the same rank; unset it",
                    settings->local_size);
    return STATUS_OK;
}

static void export_tokens(void)
{
    process_export_random("GRADSUM_MACHINE_KEY");
    process_export_random("GRADSUM_MACHINE_SECRET");
}

/* A job of one machine is found only through the tokens. With one process it has no scheduler. */
static void publish_job(const struct machine *machine)
{
    struct settings settings;
    struct error ignored;
    if (!settings_distributed(&machine->settings) && machine->settings.local_size > 1 &&
        settings_read_for_launcher(&settings, environ, &ignored) == STATUS_OK)
        registry_publish(&settings, machine->words, LOG_WARNING);
}

static void export_machine(const struct settings *settings)
{
    process_export("DMLC_ROLE", "worker");
    process_export("BYTEPS_LOCAL_SIZE", "%d", settings->local_size);
    process_export("LOCAL_WORLD_SIZE", "%d", settings->local_size);
    process_export("GROUP_WORLD_SIZE", "%d", settings->machine_count);
    process_export("WORLD_SIZE", "%d", settings->machine_count * settings->local_size);

    bool alone = settings->machine_count == 1;
    if (!getenv("MASTER_ADDR"))
        process_export("MASTER_ADDR", "%s", alone ? "127.0.0.1" : settings->scheduler_host);
    if (!getenv("MASTER_PORT"))
        process_export("MASTER_PORT", "%d", alone ? process_reserve_port() : torchrun_port);
    setenv("PYTHONUNBUFFERED", "1", 0);
}

static void export_ranks(const struct settings *settings, int local_rank)
{
    process_export("BYTEPS_LOCAL_RANK", "%d", local_rank);
    process_export("LOCAL_RANK", "%d", local_rank);

    /* Without a machine index, only the scheduler will know these. */
    unsetenv("GROUP_RANK");
    unsetenv("RANK");
    if (settings->machine != SETTING_UNSET) {
        process_export("GROUP_RANK", "%d", settings->machine);
        process_export("RANK", "%d", settings->machine * settings->local_size + local_rank);
    }
    if (settings->global_rank != SETTING_UNSET)
        process_export("RANK", "%d", settings->global_rank);
}

static void become_rank(const void *user, int local_rank)
{
    const struct machine *machine = user;
    export_ranks(&machine->settings, local_rank);
    pinning_apply(&machine->settings, &machine->gpus, local_rank);
    process_exec(machine->words);
}

static void tell_job(const void *user, const char *what_happened)
{
    const struct machine *machine = user;
    if (!settings_distributed(&machine->settings) || *machine->standing != STANDING_OUTSIDE)
        return;
    struct error cause;
    error_set(&cause, STATUS_PEER, "%s", what_happened);
    notice_send(&machine->settings, ROLE_WORKER, &cause);
}

/* It is no news of any one rank, so the supervisor gets none. */
static bool pass_news_on(const void *user, struct news *none)
{
    const struct machine *machine = user;
    (void)none;
    for (enum standing standing; standing_watch_read(machine->standing_watch, &standing);) {
        if (standing == *machine->standing)
            continue;
        if (standing != STANDING_MOVED)
            *machine->standing = standing;
        if (machine->news_outlet >= 0)
            news_write(machine->news_outlet, (struct news){machine->settings.machine, standing});
        else if (settings_distributed(&machine->settings)) /* the key of an outer gradsum-worker */
            standing_announce(machine->settings.machine_key, standing);
    }
    return false;
}

int main(int argc, char **argv)
{
    struct machine machine = {.words = argv + cli_parse(&command, argc, argv),
                              .standing = &(enum standing){STANDING_OUTSIDE},
                              .news_outlet = news_take_outlet()};
    if (!machine.words[0])
        cli_refuse(&command, "give the command to run");

    struct error error;
    if (read_machine(&machine, &error) != STATUS_OK) {
        log_error("%s", error.message);
        notice_send(&machine.settings, ROLE_WORKER, &error);
        return 2;
    }
    export_machine(&machine.settings);
    if (machine.placement.has_siblings) {
        /* Their launcher pins and supervises them. */
        export_ranks(&machine.settings, machine.settings.local_rank);
        process_exec(machine.words);
    }
    export_tokens();
    publish_job(&machine);
    machine.standing_watch = standing_watch_open(getenv("GRADSUM_MACHINE_KEY"));

    struct child children[MAX_LOCAL_SIZE] = {0};
    for (int i = 0; i < machine.settings.local_size; i++) {
        struct child *child = &children[i];
        if (machine.settings.machine == SETTING_UNSET || machine.settings.machine_count == 1)
            snprintf(child->name, sizeof child->name, "local rank %d", i);
        else
            snprintf(child->name, sizeof child->name, "machine %d's local rank %d",
                     machine.settings.machine, i);
    }
    int status = supervise(&(struct family){.children = children,
                                            .count = machine.settings.local_size,
                                            .become = become_rank,
                                            .failed = tell_job,
                                            .read_news = pass_news_on,
                                            .news_fd = machine.standing_watch,
                                            .user = &machine,
                                            .seconds_to_save = machine.settings.stop_timeout});
    registry_withdraw();
    return status;
}
