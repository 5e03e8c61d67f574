/* gradsum run: a whole job, on this machine or through ssh. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/cli.h"
#include "common/launch/gpus.h"
#include "common/launch/process.h"
#include "common/launch/registry.h"
#include "common/launch/supervisor.h"
#include "common/node/notice.h"
#include "common/settings/placement.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/ssh/remote.h"

/* Its children are the workers, then the servers, then the scheduler. */
struct job {
    int64_t workers, servers;
    int64_t procs;       /* 0 until it is known */
    int64_t min_workers; /* 0 unless it is given */
    int64_t max_restarts;
    bool makes_secret;
    struct settings settings; /* of the present attempt */
    struct gpus gpus;
    struct remote remote;
    char **words;
    int news[2]; /* a pipe from the workers, of the present attempt */
};

static void read_command_line(struct job *job, int argc, char **argv)
{
    const struct cli_option options[] = {
        {"workers", CLI_INTEGER, &job->workers, "N", "Worker machines to play, or hosts to take",
         .min = 1, .max = MAX_MACHINES},
        {"servers", CLI_INTEGER, &job->servers, "K", "Server daemons (default: 0, or every host)",
         .max = MAX_SERVERS},
        {"procs", CLI_INTEGER, &job->procs, "L",
         "Processes of each worker (default: its share of the GPUs, or 1)", .min = 1,
         .max = MAX_LOCAL_SIZE},
        {"min-workers", CLI_INTEGER, &job->min_workers, "M",
         "Go on while so many workers remain, and replace lost ones", .min = 1,
         .max = MAX_MACHINES},
        {"max-restarts", CLI_INTEGER, &job->max_restarts, "R",
         "How often to start the job again after a failure (default 0)", .max = MAX_RESTARTS},
        REMOTE_OPTIONS(&job->remote),
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum run",
        .usage = "(--workers N | --worker-hostfile FILE) [OPTION...] -- COMMAND [ARGUMENT...]",
        .summary =
            "Runs a whole job, on this machine or on others: a scheduler, K servers, and N\n"
            "workers that each run COMMAND L times. It exits with the first failure's status.",
        .example = "gradsum run --workers 4 --servers 2 -- gradsum-bench --bytes 64M",
        .options = options,
        .takes_words = true,
    };
    job->words = argv + cli_parse(&command, argc, argv);
    if (!job->words[0])
        cli_refuse(&command, "give the command to run, after '--'");
    struct error error;
    if (remote_read(&job->remote, &job->workers, &job->servers, &job->procs, &error) != STATUS_OK)
        cli_refuse(&command, "%s", error.message);
    if (job->min_workers > job->workers)
        cli_refuse(&command, "--min-workers is %d, but the job has only %d", (int)job->min_workers,
                   (int)job->workers);
}

static bool needs_scheduler(const struct job *job)
{
    return job->workers > 1 || job->servers > 0;
}

static void export_job(const struct job *job)
{
    /* These would describe some other job. */
    static const char *const stale[] = {
        "DMLC_ROLE",           "DMLC_WORKER_ID",
        "DMLC_PORT",           "GRADSUM_DEPUTY_PORT",
        "DMLC_USE_KUBERNETES", "BYTEPS_LOCAL_RANK",
        "BYTEPS_GLOBAL_RANK",  "GRADSUM_HOST_SCHEDULER",
        "GRADSUM_JOB_NAME",    "GRADSUM_SECRET_FROM_STORE",
    };
    for (size_t i = 0; i < COUNT_OF(stale); i++)
        unsetenv(stale[i]);
    char outer_launchers[SETTING_LIST_SIZE];
    launchers_list(environ, outer_launchers, sizeof outer_launchers);
    process_export("GRADSUM_IGNORE_LAUNCHER", "%s", outer_launchers);
    process_export("DMLC_NUM_WORKER", "%d", (int)job->workers);
    process_export("DMLC_NUM_SERVER", "%d", (int)job->servers);
    if (job->min_workers > 0)
        process_export("GRADSUM_MIN_WORKERS", "%d", (int)job->min_workers);
    if (job->procs > 0)
        process_export("BYTEPS_LOCAL_SIZE", "%d", (int)job->procs);
    process_export("BYTEPS_FORCE_DISTRIBUTED", "%d", job->workers == 1 && job->servers > 0);
    if (job->remote.worker_file) {
        remote_export(&job->remote);
        return;
    }
    unsetenv("DMLC_INTERFACE");
    process_export("DMLC_NODE_HOST", "127.0.0.1");
    process_export("DMLC_PS_ROOT_URI", "127.0.0.1");
    process_export("DMLC_PS_ROOT_PORT", "%d", process_reserve_port());
    process_export("MASTER_ADDR", "127.0.0.1");
    process_export("MASTER_PORT", "%d", process_reserve_port());
}

/* Deals the GPUs out in turn: workers divide them if there are enough, and share them if not. */
static void export_gpus(const struct job *job, int worker)
{
    char list[MAX_LOCAL_SIZE * 64] = "";
    size_t used = 0;
    for (int i = 0; i < job->procs && i < job->gpus.count; i++) {
        char name[63];
        gpus_name((int)((worker * job->procs + i) % job->gpus.count), name, sizeof name);
        used += (size_t)snprintf(list + used, sizeof list - used, "%s%s", i ? "," : "", name);
    }
    process_export("CUDA_VISIBLE_DEVICES", "%s", list);
}

static enum role role_of(const struct job *job, int index)
{
    if (index < job->workers)
        return ROLE_WORKER;
    return index < job->workers + job->servers ? ROLE_SERVER : ROLE_SCHEDULER;
}

static void become_node(const void *user, int index)
{
    const struct job *job = user;
    enum role role = role_of(job, index);
    if (role == ROLE_WORKER) {
        process_export("DMLC_WORKER_ID", "%d", index);
        if (job->gpus.count > 0)
            export_gpus(job, index);
    }
    if (job->remote.worker_file) {
        int64_t before = role == ROLE_WORKER ? 0 : role == ROLE_SERVER ? job->workers : index;
        become_remote_node(&job->remote, role, index - (int)before, job->words, job->news[1]);
    }
    if (role == ROLE_WORKER)
        news_direct_to(job->news[1]);
    become_daemon(role, job->words);
}

static struct child describe_node(const struct job *job, int index)
{
    enum role role = role_of(job, index);
    struct child child = {.name = "the scheduler",
                          .auxiliary = role != ROLE_WORKER,
                          .vital = role == ROLE_SCHEDULER,
                          .expendable = role == ROLE_SERVER,
                          .replaceable =
                              role == ROLE_WORKER && job->settings.min_machines != SETTING_UNSET};
    if (role == ROLE_WORKER)
        snprintf(child.name, sizeof child.name, "worker %d", index);
    else if (role == ROLE_SERVER)
        snprintf(child.name, sizeof child.name, "a server");
    return child;
}

/* A job that is still assembling would wait for the node. Any other pays no heed. */
static void tell_job(const void *user, int index, const char *what_happened)
{
    const struct job *job = user;
    struct error cause;
    error_set(&cause, STATUS_PEER, "%s", what_happened);
    notice_send_within(&job->settings, role_of(job, index), &cause, job->settings.join_timeout);
}

static bool read_news(const void *user, struct news *news)
{
    return news_read(((const struct job *)user)->news[0], news);
}

/* With a new secret and count, whatever is left of an earlier attempt cannot get in. The settings
 * are checked here, so that a mistake is reported once and not by every node. */
static enum status prepare_attempt(struct job *job, int restart_count, struct error *error)
{
    process_export("GRADSUM_RESTART_COUNT", "%d", restart_count);
    if (job->makes_secret)
        process_export_random("GRADSUM_SECRET");
    TRY(settings_read_for_launcher(&job->settings, environ, error));
    if (pipe2(job->news, O_CLOEXEC) != 0 || fcntl(job->news[0], F_SETFL, O_NONBLOCK) != 0)
        return FAIL_ERRNO(error, "cannot make a pipe");
    return STATUS_OK;
}

static int run_attempts(struct job *job, struct child *children, int count)
{
    bool was_told_to_stop = false;
    for (int restarts = 0;; restarts++) {
        struct error error;
        if (prepare_attempt(job, restarts, &error) != STATUS_OK) {
            log_error("%s", error.message);
            return 2;
        }
        if (needs_scheduler(job))
            registry_publish(&job->settings, job->words, LOG_WARNING);
        for (int i = 0; i < count; i++)
            children[i] = describe_node(job, i);
        int status =
            supervise(&(struct family){.children = children,
                                       .count = count,
                                       .become = become_node,
                                       .lost = tell_job,
                                       .read_news = read_news,
                                       .news_fd = job->news[0],
                                       .user = job,
                                       .seconds_to_save = job->settings.stop_timeout,
                                       .seconds_of_silence = job->settings.timeout,
                                       .heartbeat_interval = job->settings.heartbeat_interval,
                                       .is_remote = job->remote.worker_file != NULL,
                                       .was_told_to_stop = &was_told_to_stop,
                                       .children_forward = true});
        close(job->news[0]);
        close(job->news[1]);
        if (status == 0 || was_told_to_stop || restarts == job->max_restarts)
            return status;
        log_warning("the job failed with status %d; starting it again (restart %d of %d)", status,
                    restarts + 1, (int)job->max_restarts);
    }
}

static int run_job(struct job *job)
{
    int count = (int)(job->workers + job->servers) + needs_scheduler(job);
    struct child *children = calloc((size_t)count, sizeof *children);
    if (!children) {
        log_error("out of memory");
        return 1;
    }
    int status = run_attempts(job, children, count);
    registry_withdraw();
    free(children);
    return status;
}

int run_main(int argc, char **argv)
{
    struct job job = {.workers = SETTING_UNSET, .servers = SETTING_UNSET};
    process_trim_settings();
    read_command_line(&job, argc, argv);
    if (!job.remote.worker_file) {
        gpus_find(&job.gpus);
        if (job.procs == 0)
            job.procs = job.gpus.count > job.workers ? job.gpus.count / job.workers : 1;
    }
    export_job(&job);
    job.makes_secret = !environment_lookup(environ, "GRADSUM_SECRET") &&
                       !environment_lookup(environ, "GRADSUM_SECRET_FILE");
    int status = run_job(&job);
    remote_free(&job.remote);
    return status;
}
