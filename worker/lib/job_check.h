/* For our programs that use libgradsum as any other would: turns a call's result into ours. */
#pragma once

#include <gradsum.h>

#include "common/base/status.h"

static inline enum status job_check(gradsum_status status, struct error *error)
{
    if (status == GRADSUM_OK)
        return STATUS_OK;
    return FAIL(error, (enum status)status, "%s", gradsum_last_error());
}
