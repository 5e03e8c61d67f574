#include "worker/cuda/stage/device/launcher.h"

#include "common/base/clock.h"
#include "common/base/thread.h"

static bool await_launch(struct launcher *launcher, struct launch *launch)
{
    pthread_mutex_lock(&launcher->mutex);
    while (launcher->launches.count == 0 && !launcher->farewell)
        pthread_cond_wait(&launcher->changed, &launcher->mutex);
    const struct launch *first = fifo_front(&launcher->launches);
    if (first) {
        *launch = *first;
        fifo_pop(&launcher->launches);
    }
    pthread_mutex_unlock(&launcher->mutex);
    return first != NULL;
}

static void note(struct launcher *launcher, enum status status, const struct error *error)
{
    if (status == STATUS_OK || launcher->is_cancelled)
        return;
    launcher->failure = *error;
    launcher->is_cancelled = launcher->has_failed = true;
}

static void *run(void *argument)
{
    struct launcher *launcher = argument;
    struct error error;
    note(launcher, GPU_CHECK(cudaSetDevice(launcher->device), &error), &error);
    for (struct launch launch; await_launch(launcher, &launch);) {
        if (launch.cleans_up || !launcher->is_cancelled)
            note(launcher, launch.run(&launch, &error), &error);
    }
    fifo_free(&launcher->launches);
    launcher->farewell(launcher);
    return NULL;
}

enum status launcher_start(struct launcher *launcher, int device, struct error *error)
{
    *launcher =
        (struct launcher){device, .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER, .launches = FIFO_OF(struct launch)};
    return thread_start(&launcher->thread, "gradsum-gpu", run, launcher, error);
}

enum status launcher_add(struct launcher *launcher, struct launch launch, struct error *error)
{
    pthread_mutex_lock(&launcher->mutex);
    struct launch *added = fifo_push(&launcher->launches);
    if (added)
        *added = launch;
    pthread_cond_signal(&launcher->changed);
    pthread_mutex_unlock(&launcher->mutex);
    return added ? STATUS_OK : FAIL_MEMORY(error, "pending work for the GPU");
}

enum status launcher_check(const struct launcher *launcher, struct error *error)
{
    if (!launcher->has_failed)
        return STATUS_OK;
    *error = launcher->failure;
    return error->status;
}

/* NCCL and then the memory may each take their patience. */
void launcher_stop(struct launcher *launcher, void (*farewell)(struct launcher *launcher))
{
    struct clean_up thread = {true, launcher->thread, clock_now() + 2 * GPU_PATIENCE};
    pthread_mutex_lock(&launcher->mutex);
    launcher->farewell = farewell;
    pthread_cond_signal(&launcher->changed);
    pthread_mutex_unlock(&launcher->mutex);
    gpu_await_clean_up(thread);
}
