/* A process's GPU, which the stages of all its groups share. With NCCL's calls for all of them made
 * by one thread on one stream, every GPU of a machine runs them in the same order. */
#pragma once

#include "worker/cuda/stage/device/launcher.h"
#include "worker/cuda/stage/device/tickets.h"

enum stream_job {
    STREAM_TO_HOST,
    STREAM_TO_DEVICE,
    STREAM_HOPS,
    STREAM_SENDS, /* the callers' threads enqueue on this one, and the launcher on the others */
    STREAM_COUNT,
};

/* No lock here that the progress thread waits for is held during a call to CUDA. */
struct gpu_device {
    struct device_state state;
    int number;
    cudaStream_t streams[STREAM_COUNT];
    cudaEvent_t handover; /* the launcher's, from one stream to another */
    struct launcher launcher;
    struct tickets tickets;
    struct mirrors mirrors;

    pthread_mutex_t mutex; /* guards the list */
    struct gpu_stage *stages;
    atomic_uint holders;      /* the job, and each stage until it is destroyed */
    atomic_uint freeing;      /* stages that are destroyed, but not yet freed */
    pthread_mutex_t nccl_use; /* keeps an abort from a communicator that the launcher is calling */
    atomic_bool is_aborted, is_drained;

    /* The sums of those of all rings. */
    atomic_uint unsealed;
    unsigned early_leaves;
};

/* For the current device. It is held once, until its state is closed. */
enum status gpu_device_open(int number, struct gpu_device **opened, struct error *error);

/* The last holder waits for the memory to be freed, but not for ever. */
void gpu_device_release(struct gpu_device *device);
