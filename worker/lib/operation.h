/* An operation as the caller gave it: checked, then made a request. On the caller's thread. */
#pragma once

#include "worker/lib/pipeline.h"

struct operation {
    enum collective collective;
    const void *input;
    void *output;
    uint64_t count;
    unsigned dtype;
    unsigned op;
    int root;
    const char *name;
    int32_t priority;
    unsigned memory;
    void *stream;
    unsigned wire;
    uint32_t use_count;
    const int64_t *shape;
    uint32_t dimensions;
};

/* The caller holds `*started`, which is set only on success. */
enum status operation_start(struct pipeline *pipeline, const struct operation *operation,
                            struct request **started, struct error *error);
