/* The table of the run-time module that holds the CUDA back end. */
#pragma once

#include "worker/apps/bert/model/ops/ops.h"

#define BERT_CUDA_MODULE "bert_cuda"

struct bert_cuda_module {
    /* STATUS_UNSUPPORTED means that there is no GPU that it could use. */
    bert_backend_opener *open;
};
