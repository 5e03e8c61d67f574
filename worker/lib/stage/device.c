#include "worker/lib/stage/stage.h"

enum status device_stage_open(const struct stage_params *params, const void *pointer,
                              struct stage **stage, struct error *error)
{
    (void)params;
    (void)pointer;
    (void)stage;
    return FAIL(error, STATUS_UNSUPPORTED, "this build cannot take tensors in GPU memory");
}
