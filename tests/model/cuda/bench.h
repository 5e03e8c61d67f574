/* Runs one scenario of operations on the CPU back end and on the GPU, from the same inputs, and
 * compares every buffer afterwards. Guard values surround each. */
#pragma once

#include "tests/model/rig/trial.h"
#include "worker/apps/bert/model/ops/ops.h"

#define BENCH_BUFFERS 16

enum buffer_kind {
    BUFFER_MATRIX, /* in the back end's precision */
    BUFFER_FLOATS,
    BUFFER_DOUBLES,
    BUFFER_OPAQUE, /* bytes, of which only the guards are checked */
};

struct buffer {
    const char *name;
    enum buffer_kind kind;
    uint64_t count;
    char *allocation;
};

struct bench {
    struct bert_backend *backend;
    const struct bert_ops *ops;
    struct buffer buffers[BENCH_BUFFERS];
    int buffer_count;
};

/* In place of a spread: NaN, for what an operation must write before anything reads it. */
#define UNSET 0.0F

/* Random values within `spread`, a power of two, that every precision holds exactly. */
void *bench_matrix(struct bench *bench, const char *name, uint64_t count, float spread);
float *bench_floats(struct bench *bench, const char *name, uint64_t count, float spread);

/* A copy of host values, or with `host` NULL, scratch. */
void *bench_copy(struct bench *bench, const char *name, enum buffer_kind kind, const void *host,
                 uint64_t count);

struct dropout bench_dropout(struct bench *bench, int tokens, double rate);

/* What a scenario's numbers mean is its own affair. */
typedef void scenario(struct bench *bench, const int *shape);

/* Returns the largest error, as a share of what the GPU's precision is allowed. */
double bench_compare(struct bert_backend *cpu, struct bert_backend *gpu, scenario *play,
                     const int *shape);
