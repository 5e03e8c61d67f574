#include "worker/apps/baselines/baseline.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/module.h"
#include "common/settings/settings.h"
#include "worker/apps/baselines/module.h"
#include "worker/lib/job_check.h"

struct baseline {
    const struct baseline_module *module;
    struct ring *ring;
    gradsum_context *job;
    double stall_timeout;
    double called_at;
};

static enum status share(void *owner, void *bytes, size_t size, struct error *error)
{
    struct baseline *baseline = owner;
    return job_check(gradsum_broadcast(baseline->job, bytes, size, GRADSUM_U8, 0, NULL, NULL),
                     error);
}

static enum status watch_job(void *owner, struct error *error)
{
    struct baseline *baseline = owner;
    if (clock_now() > baseline->called_at + baseline->stall_timeout)
        return FAIL(error, STATUS_TIMEOUT,
                    "NCCL has made no progress for %g s (GRADSUM_STALL_TIMEOUT); does every rank "
                    "make the same calls?",
                    baseline->stall_timeout);
    return job_check(gradsum_check(baseline->job), error);
}

static enum status join(struct baseline *baseline, struct error *error)
{
    struct settings settings;
    TRY(settings_read(&settings, ROLE_WORKER, environ, error));
    baseline->stall_timeout = settings.stall_timeout;
    const void *table;
    TRY(module_load("baseline", sizeof *baseline->module, &table, error));
    baseline->module = table;

    struct ring_members members = {
        .rank = gradsum_rank(baseline->job),
        .size = gradsum_size(baseline->job),
        .interrupt = {watch_job, baseline},
        .share = share,
    };
    baseline->called_at = clock_now();
    return baseline->module->open(&members, &baseline->ring, error);
}

enum status baseline_open(gradsum_context *job, struct baseline **created, struct error *error)
{
    struct baseline *baseline = calloc(1, sizeof *baseline);
    if (!baseline)
        return FAIL_MEMORY(error, "the NCCL baseline");
    baseline->job = job;
    enum status status = join(baseline, error);
    if (status == STATUS_OK)
        *created = baseline;
    else
        baseline_close(baseline);
    return status;
}

enum status baseline_narrow(struct baseline *baseline, gradsum_dtype type, uint64_t count,
                            struct error *error)
{
    return baseline->module->narrow(baseline->ring, (enum dtype)type, count, error);
}

enum status baseline_start(struct baseline *baseline, void *buffer, uint64_t count,
                           gradsum_dtype dtype, void *stream, struct error *error)
{
    baseline->called_at = clock_now();
    return baseline->module->start(baseline->ring, buffer, count, (enum dtype)dtype, stream, error);
}

enum status baseline_finish(struct baseline *baseline, struct error *error)
{
    baseline->called_at = clock_now();
    return baseline->module->finish(baseline->ring, error);
}

void baseline_close(struct baseline *baseline)
{
    if (baseline && baseline->ring)
        baseline->module->close(baseline->ring);
    free(baseline);
}
