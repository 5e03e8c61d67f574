/* An operation as the caller gave it: checked, then made a request. On the caller's thread. */
#pragma once

#include "worker/lib/pipeline.h"

enum {
    ANY_SOURCE = -1
};

struct operation {
    enum collective collective;
    const void *input;
    void *output;
    uint64_t count;
    unsigned dtype;
    unsigned op;
    int root; /* or a message's peer, which for a receive may be ANY_SOURCE */
    const char *name;
    int32_t priority;
    unsigned memory;
    void *stream;
    unsigned wire;
    uint32_t use_count;
    const int64_t *shape;
    uint32_t dimensions;

    int64_t tag; /* these two for a message */
    int *source;
    const uint64_t *input_counts,
        *output_counts; /* for an all-to-all; NULL stands for `count` each */
};

/* The caller holds `*started`, which is set only on success. */
enum status operation_start(struct pipeline *pipeline, const struct operation *operation,
                            struct request **started, struct error *error);
