/* Operations in words, for errors. */
#pragma once

#include "common/base/status.h"
#include "proto/frame.h"

struct words {
    char text[128];
};

/* Such as "reduce (sum) of f32[1000] with root 2". Any bytes at all may be given. */
struct words describe(const struct description *description);

/* No size may be negative. */
struct packed_shape shape_pack(const int64_t *sizes, uint32_t dimensions);

/* To end an error with: such as "; the shapes differ: [2, 3] and [3, 2]", or else nothing. */
struct words describe_shapes(const struct description *one, const struct description *other);

/* The error for two ranks whose collective number `sequence`, counted from 0, differs. */
void describe_mismatch(struct error *error, uint64_t sequence, const char *one,
                       const struct description *its, const char *other,
                       const struct description *others);

bool collective_reduces(enum collective collective);
