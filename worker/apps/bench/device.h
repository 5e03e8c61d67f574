/* The tensor's twin on a GPU, for --device cuda. */
#pragma once

#include "worker/apps/bench/comm.h"

/* Starts zeroed. */
struct device {
    const struct buffers_module *buffers;
    struct tensor tensor;
};

/* Takes the GPU of this local rank. Close the device even after a failure. */
enum status device_open(struct device *device, const struct comm *comm, const struct tensor *host,
                        struct error *error);
void device_close(struct device *device);

/* Copies to or from the twin, and waits until that is done. */
enum status device_copy(const struct device *device, const struct tensor *to,
                        const struct tensor *from, struct error *error);
