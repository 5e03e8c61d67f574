/* The driver's calls that CUDA's runtime lacks. They are looked up, since a module must load where
 * there is no driver to link to. */
#pragma once

#include <cuda.h>

#include "common/base/status.h"

typedef CUresult memory_operation(CUstream stream, CUdeviceptr flag, cuuint32_t value,
                                  unsigned options);

extern struct driver {
    memory_operation *write_value, *wait_value;
    CUresult (*get_context)(CUcontext *context);
    CUresult (*set_context)(CUcontext context);
} driver;

/* Comes before all else here. From any thread. */
enum status driver_load(struct error *error);

/* Makes `device` current, until driver_return() is given what was before, even after a failure. */
enum status driver_visit(int device, CUcontext *before, struct error *error);
void driver_return(CUcontext before);
