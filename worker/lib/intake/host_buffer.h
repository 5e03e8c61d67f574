/* Tells a caller's host memory from what would crash a data thread later: GPU memory, which CUDA
 * maps without access for the CPU, and memory that is unmapped, too short or read-only. It needs no
 * CUDA, and costs one quick system call for each end of a buffer. Any thread may call. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"

/* Either buffer may be NULL; one that is not has at least one byte. */
enum status host_buffers_check(const char *input, uint64_t input_bytes, char *output,
                               uint64_t output_bytes, struct error *error);
