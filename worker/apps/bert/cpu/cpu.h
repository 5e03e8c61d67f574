/* The CPU back end: fp32. Operations finish before returning. */
#pragma once

#include "worker/apps/bert/model/ops/ops.h"

/* Also gives OpenBLAS this rank's share of the cores, unless OPENBLAS_NUM_THREADS is set. */
bert_backend_opener cpu_backend_open;
