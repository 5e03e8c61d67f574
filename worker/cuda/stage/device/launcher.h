/* The thread that calls CUDA and NCCL for the progress thread, in the order given.
 *
 * While a gate is closed, any such call may block: the GPU's queue may be full, or another thread
 * may wait for the GPU with the driver's lock held, as in cudaFree() or a kernel's first launch.
 * The progress thread opens the gates, so it must make none. */
#pragma once

#include <stdatomic.h>

#include "common/base/fifo.h"
#include "worker/cuda/gpu.h"
#include "worker/lib/stage/stage.h"

struct launch {
    enum status (*run)(const struct launch *launch, struct error *error);
    struct gpu_stage *gpu;
    struct step step;
    bool awaits_input;  /* for entering: the step's input may not be ready, */
    bool awaits_leaves; /* and steps that left early may still use its memory */
    bool cleans_up;     /* it runs after a failure too */
};

struct launcher {
    int device;
    pthread_t thread;
    pthread_mutex_t mutex; /* guards the next two */
    pthread_cond_t changed;
    struct fifo launches;
    void (*farewell)(struct launcher *launcher);

    atomic_bool is_cancelled; /* only launches that clean up are run */
    atomic_bool has_failed;
    struct error failure; /* of the first launch that failed */
};

enum status launcher_start(struct launcher *launcher, int device, struct error *error);

/* From any thread. It does not wait. */
enum status launcher_add(struct launcher *launcher, struct launch launch, struct error *error);

/* The error of a launch, if one has failed. */
enum status launcher_check(const struct launcher *launcher, struct error *error);

/* After its launches the thread runs `farewell`, which may free the launcher. This waits for that,
 * but not for ever. */
void launcher_stop(struct launcher *launcher, void (*farewell)(struct launcher *launcher));
