/* A file that `prepare` reads, and a list of them. */
#pragma once

#include "common/base/util.h"

struct input_file {
    char *name;        /* as the user knows it */
    char *path;        /* where it is read from; "-" is stdin */
    uint64_t size;     /* 0 for a pipe */
    bool is_pipe;      /* it can be read only once */
    bool is_table;     /* Parquet or Arrow */
    bool is_companion; /* by its name, such as README.md */
};

struct inputs {
    struct input_file *items;
    size_t count, capacity;
};
