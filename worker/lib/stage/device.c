/* The stage for GPU memory is in a module, worker/cuda/stage, since it needs CUDA and NCCL. */
#include "common/base/module.h"
#include "worker/lib/stage/stage.h"

enum status device_stage_open(const struct stage_params *params, const void *pointer,
                              struct stage **stage, struct error *error)
{
    const void *table;
    if (module_load("stage", sizeof(struct stage_module), &table, error) != STATUS_OK) {
        error_prefix(error, "cannot take tensors in GPU memory: ");
        return error->status;
    }
    const struct stage_module *module = table;
    return module->open(params, pointer, stage, error);
}
