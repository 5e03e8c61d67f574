/* What is asked of a back end, and what an open one says of itself. */
#pragma once

#include "common/base/status.h"

enum bert_device {
    BERT_DEVICE_AUTO, /* a GPU if there is one, else the CPU */
    BERT_DEVICE_CPU,
    BERT_DEVICE_CUDA,
};

/* The type of activations and of the weights in matrix products. Master weights, gradients and
 * optimizer state are always fp32. */
enum bert_precision {
    BERT_PRECISION_AUTO, /* fp32 on the CPU; bf16 on a GPU that has it, else fp16 */
    BERT_PRECISION_FP32,
    BERT_PRECISION_BF16,
    BERT_PRECISION_FP16, /* with dynamic loss scaling */
};

/* Indexed by those enums, and ending with NULL. */
extern const char *const bert_device_names[];
extern const char *const bert_precision_names[];

/* A source of zeroed host memory, which stays the allocator's. */
struct bert_allocator {
    enum status (*allocate)(void *owner, uint64_t bytes, void **memory, struct error *error);
    void *owner;
};

struct bert_backend_options {
    enum bert_device device;
    enum bert_precision precision;
    int local_rank; /* picks the GPU, modulo their number */
    int local_size; /* ranks that share this machine's GPUs; 0 counts as 1 */

    /* What the CPU back end may use; 0 for all that the process may. */
    int cores;
    uint64_t memory_bytes;

    /* These need a GPU. Each changes the results by rounding. */
    bool uses_graphs; /* in training, the encoder's layers are replayed from CUDA graphs */
    bool fuses_gelu;  /* the encoder's GELU, of the tanh form, is part of its matrix products */

    bool keeps_backup;                        /* models have room for bert_model_back_up() */
    struct bert_allocator gradient_allocator; /* if given, it holds the CPU's gradients */
};

/* Read only. */
struct bert_backend {
    const struct bert_ops *ops;
    enum bert_device device;       /* never AUTO; also the kind of memory that gradients are in */
    enum bert_precision precision; /* never AUTO */
    void *stream;                  /* the cudaStream_t of all its work; NULL on the CPU */
    char description[320];         /* such as "GPU 0 (NVIDIA H100 80GB HBM3) in bf16" */
    bool uses_graphs, fuses_gelu, keeps_backup;
    struct bert_allocator gradient_allocator; /* never set on a GPU */
};
