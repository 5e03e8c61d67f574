/* The GPUs that a child process would see, found without linking or loading CUDA in this one. */
#pragma once

#include <stddef.h>

#include "common/settings/settings.h"

struct gpus {
    int count;                        /* 0 without a driver */
    char bus_ids[MAX_LOCAL_SIZE][32]; /* in CUDA's order, such as "0000:3b:00.0" */
};

/* Lists the GPUs, up to as many as NVIDIA_VISIBLE_DEVICES has items. */
void gpus_find(struct gpus *gpus);

/* One for each GPU. Without any, a list in NVIDIA_VISIBLE_DEVICES still counts, as in BytePS. */
int gpus_process_count(const struct gpus *gpus);

/* What a child's CUDA_VISIBLE_DEVICES must call the GPU that has this index here. */
void gpus_name(int index, char *name, size_t size);
