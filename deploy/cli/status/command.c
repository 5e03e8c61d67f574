/* gradsum status: a running job's nodes and rates, and who holds it up. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/cli.h"
#include "common/base/clock.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/status/print.h"
#include "deploy/cli/status/query.h"
#include "deploy/cli/status/target.h"

enum {
    TRIES_BEFORE_NOTICE = 20
};
static const double seconds_between_tries = 0.25;

struct request {
    const char *scheduler;
    int64_t launcher;
    double interval;
    bool watch, json;
};

static struct request read_command_line(int argc, char **argv)
{
    struct request request = {.interval = 2};
    const struct cli_option options[] = {
        {"scheduler", CLI_TEXT, &request.scheduler, "HOST:PORT",
         .help = "Where the job's scheduler is"},
        {"job", CLI_INTEGER, &request.launcher, "PID", "The job's launcher, if you run several",
         .min = 1, .max = INT_MAX},
        {"interval", CLI_NUMBER, &request.interval, "SECONDS",
         "How long to measure; best a few steps (default 2)", .min = 0.1, .max = 3600},
        {"watch", CLI_FLAG, &request.watch, .help = "Go on until the job ends"},
        {"json", CLI_FLAG, &request.json, .help = "Print each report as one line of JSON"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum status",
        .usage = "[--scheduler HOST:PORT | --job PID] [--interval SECONDS] [--watch] [--json]",
        .summary = "Shows a running job: its nodes, their shares and rates, and which rank the\n"
                   "others are waiting for. By default it is the job of DMLC_PS_ROOT_URI and\n"
                   "DMLC_PS_ROOT_PORT, or else the one that you started here with `gradsum run`.\n"
                   "Any other needs its GRADSUM_SECRET or GRADSUM_SECRET_FILE, if it has one.",
        .example = "gradsum status --watch",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    if (request.scheduler && request.launcher)
        cli_refuse(&command, "give --scheduler or --job, not both");
    return request;
}

static enum status show(const struct request *request, const Gs__Overview *earlier,
                        const Gs__Overview *later, struct error *error)
{
    struct report report;
    TRY(report_make(earlier, later, &report, error));
    bool repeats_table = request->watch && !request->json, redraws = isatty(STDOUT_FILENO);
    if (repeats_table && redraws)
        fputs("\033[H\033[2J", stdout);
    (request->json ? report_print_json : report_print)(&report);
    if (repeats_table && !redraws)
        putchar('\n');
    free(report.nodes);
    return fflush(stdout) == 0 ? STATUS_OK : FAIL_ERRNO(error, "cannot write its output");
}

static void pause_for(double seconds)
{
    struct timespec pause = clock_timespec(seconds);
    nanosleep(&pause, NULL);
}

/* A launcher has no scheduler while its job starts or restarts, and each attempt has a new secret.
 * So its record is read anew, and a watch waits for as long as there is one. */
static enum status query(const struct request *request, struct job_record *target,
                         Gs__Envelope **answer, struct error *error)
{
    for (int tries = 1;; tries++) {
        bool has_record =
            target->launcher && target_find(NULL, target->launcher, target, error) == STATUS_OK;
        enum status status = query_job(target, answer, error);
        if (!request->watch || !has_record || (status != STATUS_PEER && status != STATUS_SETTING))
            return status;
        if (tries == TRIES_BEFORE_NOTICE)
            log_warning("waiting, since launcher %d still runs: %s", target->launcher,
                        error->message);
        pause_for(seconds_between_tries);
    }
}

/* `*latest` comes in as the first query. */
static enum status follow(const struct request *request, struct job_record *target,
                          Gs__Envelope **latest, struct error *error)
{
    if (!request->watch && !(*latest)->overview->geometry)
        return show(request, (*latest)->overview, (*latest)->overview, error);
    enum status status = STATUS_OK;
    for (bool has_shown = false; status == STATUS_OK && (request->watch || !has_shown);) {
        pause_for(request->interval);
        Gs__Envelope *next = NULL;
        TRY(query(request, target, &next, error));
        has_shown = report_is_possible((*latest)->overview, next->overview);
        if (has_shown)
            status = show(request, (*latest)->overview, next->overview, error);
        message_free(*latest);
        *latest = next;
    }
    return status;
}

int status_main(int argc, char **argv)
{
    struct request request = read_command_line(argc, argv);
    struct job_record target;
    struct error error;
    if (target_find(request.scheduler, (int)request.launcher, &target, &error) != STATUS_OK) {
        log_error("%s", error.message);
        return 2;
    }
    Gs__Envelope *latest = NULL;
    enum status status = query(&request, &target, &latest, &error);
    if (status == STATUS_OK)
        status = follow(&request, &target, &latest, &error);
    bool has_ended = latest && status == STATUS_PEER;
    message_free(latest);
    if (has_ended)
        log_warning("the job has ended");
    else if (status != STATUS_OK)
        log_error("%s", error.message);
    return status != STATUS_OK && !(has_ended && request.watch);
}
