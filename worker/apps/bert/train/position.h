/* How far a run has come. With its options, this decides the rates and samples still to come. */
#pragma once

#include <stdint.h>

struct position {
    int64_t step;           /* steps done */
    uint64_t sample;        /* the next one */
    uint64_t epoch_samples; /* at the latest step's length; 0 before the first */
    double epochs;          /* passes over the corpus so far */
};
