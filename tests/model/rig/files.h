/* The files through which Python hands cases to this folder's programs (see cases.py). Any failure
 * ends the program. */
#pragma once

#include "worker/apps/bert/model/model.h"

/* Prints the error and exits unless `status` is STATUS_OK. */
void must(enum status status, const struct error *error);

struct test_case {
    struct bert_config config;
    struct bert_limits limits;
    struct bert_batch *batches;
    int batch_count;
};

void test_case_read(struct test_case *test_case, const char *path);
void test_case_free(struct test_case *test_case);

/* A pass over one batch that is a whole step. */
struct bert_pass whole_step(const struct bert_batch *batch, uint64_t step);
