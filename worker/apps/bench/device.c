#include "worker/apps/bench/device.h"

#include "common/base/module.h"
#include "worker/apps/bench/pattern.h"
#include "worker/cuda/buffers/buffers.h"

static size_t bytes_of(const struct tensor *tensor)
{
    return tensor->count * element_size(tensor->dtype);
}

enum status device_open(struct device *device, const struct comm *comm, const struct tensor *host,
                        struct error *error)
{
    const void *table;
    TRY(module_load("buffers", sizeof *device->buffers, &table, error));
    device->buffers = table;
    device->tensor =
        (struct tensor){.count = host->count, .dtype = host->dtype, .wire = host->wire};
    TRY(device->buffers->open(comm->rank % comm->local_size, &device->tensor.stream, error));
    return device->buffers->allocate(max_u64(bytes_of(host), 1), &device->tensor.data, error);
}

void device_close(struct device *device)
{
    if (device->tensor.data)
        device->buffers->free(device->tensor.data);
    if (device->tensor.stream)
        device->buffers->close(device->tensor.stream);
}

enum status device_copy(const struct device *device, const struct tensor *to,
                        const struct tensor *from, struct error *error)
{
    TRY(device->buffers->copy(to->data, from->data, bytes_of(to), device->tensor.stream, error));
    return device->buffers->synchronize(device->tensor.stream, error);
}
