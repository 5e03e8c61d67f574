/* Reads floating-point tensors from a safetensors file: the length of a JSON header, the header,
 * and then the data. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "common/base/status.h"

struct safetensors {
    const char *path; /* the caller's */
    FILE *stream;
    json_t *header; /* each tensor's entry, by name */
    uint64_t data_start, data_size;
};

struct stored_tensor {
    const char *name; /* the caller's */
    int dimensions;   /* 1 or 2 */
    int64_t shape[2];
    uint64_t count, offset;
    const struct stored_type *type;
};

/* Whatever the result, the file must be closed. */
enum status safetensors_open(struct safetensors *file, const char *path, struct error *error);
void safetensors_close(struct safetensors *file);

/* `name` is in the header. Fails unless it is a vector or a matrix that lies within the file. */
enum status safetensors_find(const struct safetensors *file, const char *name,
                             struct stored_tensor *tensor, struct error *error);

/* Fills `tensor->count` values. Fails if one is not finite. */
enum status safetensors_read(const struct safetensors *file, const struct stored_tensor *tensor,
                             float *values, struct error *error);
