/* Gives each tensor name an id, and checks that all ranks describe it alike. */
#pragma once

#include "common/base/status.h"
#include "proto/control.pb-c.h"

struct tensors {
    void *by_name; /* a tsearch() tree */
    const struct tensor *newest;
    uint32_t count;
};

/* Fills `answer`, which borrows the name. `who` is a label that outlives the table. */
enum status tensors_declare(struct tensors *tensors, const char *who, const Gs__Declare *declare,
                            Gs__TensorId *answer, struct error *error);

/* For when no more names can come: fails on one that fewer than all ranks have used. */
enum status tensors_check_shared(const struct tensors *tensors, uint32_t rank_count,
                                 struct error *error);

void tensors_free(struct tensors *tensors);
