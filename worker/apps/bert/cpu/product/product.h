/* Matrix products in fp32. One thread uses a multiplier at a time. */
#pragma once

#include "common/base/status.h"
#include "worker/apps/bert/cpu/product/operands.h"

/* A way to multiply. All but the last are our own, use one thread and give the same bits. */
struct product_method {
    const char *name;
    bool (*present)(void);            /* NULL for the last, OpenBLAS, which runs anywhere */
    const struct tile_kernel *kernel; /* likewise */
};

/* The fastest on one thread comes first. */
extern const struct product_method product_methods[];

const struct product_method *product_best_method(void);

struct multiplier {
    const struct tile_kernel *kernel;
    float *workspace;
};

enum status multiplier_init(struct multiplier *multiplier, const struct product_method *method,
                            struct error *error);
void multiplier_free(struct multiplier *multiplier);

void product_run(const struct multiplier *multiplier, const struct product *product);

/* With as many threads as OpenBLAS has been given. */
void product_run_with_openblas(const struct product *product);
