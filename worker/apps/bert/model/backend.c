#include "worker/apps/bert/model/backend.h"

#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/module.h"
#include "worker/apps/bert/cpu/cpu.h"
#include "worker/apps/bert/cuda/module.h"

static enum status open_cuda(const struct bert_backend_options *options,
                             struct bert_backend **backend, struct error *error)
{
    const void *table;
    TRY(module_load(BERT_CUDA_MODULE, sizeof(struct bert_cuda_module), &table, error));
    return ((const struct bert_cuda_module *)table)->open(options, backend, error);
}

/* Only the lack of a GPU leads to the CPU. A GPU that fails is an error. */
static enum status open_any(const struct bert_backend_options *options,
                            struct bert_backend **backend, struct error *error)
{
    if (options->device == BERT_DEVICE_CPU)
        return cpu_backend_open(options, backend, error);
    enum status status = open_cuda(options, backend, error);
    if (status != STATUS_UNSUPPORTED)
        return status;
    if (options->device == BERT_DEVICE_CUDA) {
        error_prefix(error, "cannot use a GPU: ");
        return error->status = STATUS_DEVICE;
    }
    log_info("using the CPU: %s", error->message);
    return cpu_backend_open(options, backend, error);
}

enum status bert_backend_open(const struct bert_backend_options *options,
                              struct bert_backend **backend, struct error *error)
{
    *backend = NULL;
    struct bert_backend_options complete = *options;
    if (complete.local_size == 0)
        complete.local_size = 1;
    if (complete.local_rank < 0 || complete.local_rank >= complete.local_size)
        return FAIL(error, STATUS_ARGUMENT, "the local rank is %d, but the local size %d",
                    complete.local_rank, complete.local_size);
    TRY(open_any(&complete, backend, error));
    bool on_cpu = (*backend)->device == BERT_DEVICE_CPU;
    (*backend)->gradient_allocator =
        on_cpu ? options->gradient_allocator : (struct bert_allocator){0};
    (*backend)->uses_graphs = options->uses_graphs;
    (*backend)->fuses_gelu = options->fuses_gelu;
    (*backend)->keeps_backup = options->keeps_backup;
    char *description = (*backend)->description;
    size_t length = strlen(description);
    snprintf(description + length, sizeof(*backend)->description - length, " in %s",
             bert_precision_names[(*backend)->precision]);
    return STATUS_OK;
}

void bert_stopwatch_start(struct bert_backend *backend)
{
    backend->ops->stamp(backend, 0);
}

void bert_stopwatch_stop(struct bert_backend *backend)
{
    backend->ops->stamp(backend, 1);
}

double bert_stopwatch_read(struct bert_backend *backend)
{
    return backend->ops->between_stamps(backend);
}

void bert_backend_close(struct bert_backend *backend)
{
    if (backend)
        backend->ops->close(backend);
}
