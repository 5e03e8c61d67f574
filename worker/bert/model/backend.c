#include "worker/bert/model/backend.h"

#include "worker/bert/cpu/cpu.h"

const char *const bert_device_names[] = {"auto", "cpu", "cuda", NULL};
const char *const bert_precision_names[] = {"auto", "fp32", "bf16", "fp16", NULL};

enum status bert_backend_open(const struct bert_backend_options *options,
                              struct bert_backend **backend, struct error *error)
{
    *backend = NULL;
    if (options->device == BERT_DEVICE_CUDA)
        return FAIL(error, STATUS_UNSUPPORTED, "this build has no CUDA back end");
    return cpu_backend_open(options, backend, error);
}

void bert_backend_close(struct bert_backend *backend)
{
    if (backend)
        backend->ops->close(backend);
}
