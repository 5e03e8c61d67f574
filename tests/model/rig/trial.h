/* A model with a random batch, for cmocka tests. Any failure fails the running test. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "worker/apps/bert/model/model.h"

/* Runs a call whose last argument is `&error`. */
#define ASSERT_OK(call)                    \
    do {                                   \
        struct error error;                \
        if ((call) != STATUS_OK)           \
            fail_msg("%s", error.message); \
    } while (0)

/* Likewise, for a call that must fail with a message that holds `text`. */
#define ASSERT_REFUSED(call, expected, text)                             \
    do {                                                                 \
        struct error error = {0};                                        \
        assert_int_equal((call), (expected));                            \
        if (!strstr(error.message, (text)))                              \
            fail_msg("\"%s\" does not say \"%s\"", error.message, text); \
    } while (0)

struct trial {
    struct bert_backend *backend;
    struct bert_config config;
    struct bert_limits limits;
    struct bert_model *model;
    struct bert_batch batch;
    uint64_t value_count; /* of all parameters */
};

/* Two layers of two heads each, with dropout, and weights large enough for attention to matter. */
struct bert_config trial_config(int hidden_size);

void trial_open(struct trial *trial, struct bert_backend_options options,
                const struct bert_config *config, const struct bert_limits *limits);
void trial_close(struct trial *trial);

/* Refills the batch with samples `first` to `first + count`. Each is always the same sequence. */
void trial_fill(struct trial *trial, int first, int count);

/* A pass over the batch, in a step with more labels than any trial has. */
struct bert_pass trial_pass(uint64_t step, bool first);

/* Accumulates the batch, and returns its part of the step's loss. */
double trial_accumulate(struct trial *trial, uint64_t step, bool first);

struct bert_report trial_update(struct trial *trial, enum bert_optimizer optimizer);

/* All parameters end to end, in memory that the caller frees. */
float *trial_read(struct trial *trial, enum bert_plane plane);
void trial_write(struct trial *trial, enum bert_plane plane, const float *values);

/* Euclidean, and NaN if either holds one. `b` may be NULL, for the origin. */
double distance(const float *a, const float *b, uint64_t count);
double relative_error(const float *actual, const float *expected, uint64_t count);
