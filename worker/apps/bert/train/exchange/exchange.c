#include "worker/apps/bert/train/exchange/exchange.h"

const char *const exchange_names[] = {"gradsum", "nccl", "mpi", "gloo", NULL};
const struct exchange_ops *const exchange_ways[] = {&push_pull_exchange, &nccl_exchange,
                                                    &mpi_exchange, &gloo_exchange};

_Static_assert(COUNT_OF(exchange_names) == COUNT_OF(exchange_ways) + 1, "each way has a name");
