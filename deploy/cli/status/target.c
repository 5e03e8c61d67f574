#include "deploy/cli/status/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/printable.h"
#include "common/settings/environment.h"
#include "scheduler/phrases.h"

static char *entry_of(const char *name)
{
    char *value = getenv(name);
    return value ? value - strlen(name) - 1 : "";
}

/* The job's other variables may be anything: this is no node of it. */
static enum status read_variables(struct job_record *target, struct error *error)
{
    char *const environment[] = {"DMLC_NUM_WORKER=2",
                                 entry_of("DMLC_PS_ROOT_URI"),
                                 entry_of("DMLC_PS_ROOT_PORT"),
                                 entry_of("GRADSUM_SECRET"),
                                 entry_of("GRADSUM_SECRET_FILE"),
                                 "BYTEPS_LOG_HIDE_TIME=1",
                                 NULL};
    struct settings settings;
    TRY(settings_read(&settings, ROLE_SERVER, environment, error));
    *target = (struct job_record){.secret = settings.secret};
    endpoint_for_tcp(target->endpoint, settings.scheduler_host, settings.scheduler_port);
    return STATUS_OK;
}

static enum status export_address(const char *address, struct error *error)
{
    const char *colon = strrchr(address, ':');
    char *end = NULL;
    long port = colon ? strtol(colon + 1, &end, 10) : 0;
    if (colon == address || port < 1 || port > UINT16_MAX || *end)
        return FAIL(error, STATUS_ARGUMENT, "--scheduler takes HOST:PORT, not '%.100s'", address);
    char host[SETTING_TEXT_SIZE];
    snprintf(host, sizeof host, "%.*s", (int)(colon - address), address);
    setenv("DMLC_PS_ROOT_URI", host, 1);
    setenv("DMLC_PS_ROOT_PORT", colon + 1, 1);
    return STATUS_OK;
}

/* The job may have made a secret that its user never saw. */
static void borrow_secret(struct job_record *target)
{
    static struct job_record records[MAX_JOB_RECORDS];
    for (int i = registry_list(records); i-- > 0 && target->secret.size == 0;) {
        if (strcmp(strrchr(records[i].endpoint, ':'), strrchr(target->endpoint, ':')) == 0)
            target->secret = records[i].secret;
    }
}

static enum status choose_record(int launcher, struct job_record *target, struct error *error)
{
    static struct job_record records[MAX_JOB_RECORDS];
    int count = registry_list(records);
    for (int i = 0; i < count; i++) {
        if (launcher ? records[i].launcher == launcher : count == 1) {
            *target = records[i];
            return STATUS_OK;
        }
    }
    if (count == 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "found no job of two or more processes that you started here; give "
                    "--scheduler HOST:PORT, or set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT");
    error_set(error, STATUS_ARGUMENT, "choose one of your jobs:");
    for (int i = 0; i < count; i++) {
        make_printable(records[i].command);
        phrase_append(error->message, sizeof error->message, "\n  --job %-8d %s",
                      records[i].launcher, records[i].command);
    }
    return STATUS_ARGUMENT;
}

enum status target_find(const char *scheduler, int launcher, struct job_record *target,
                        struct error *error)
{
    if (scheduler)
        TRY(export_address(scheduler, error));
    if (launcher || !environment_lookup(environ, "DMLC_PS_ROOT_URI"))
        return choose_record(launcher, target, error);
    TRY(read_variables(target, error));
    borrow_secret(target);
    return STATUS_OK;
}
