/* The arrays that error feedback works on, as feedback.h describes them. */
#pragma once

#include "proto/wire.h"

struct feedback_layout {
    uint64_t message_count;
    uint64_t history_count; /* 0 for a format without feedback, whose message is the tensor */
};

/* One tensor on one rank. */
struct feedback {
    enum wire_format wire;
    uint64_t count; /* of the tensor and of the residual */
    float *residual, *history, *message;
};
