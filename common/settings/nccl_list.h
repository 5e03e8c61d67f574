/* NCCL's lists of devices and interfaces: "mlx5,mlx4_0:1" takes names with those beginnings, a
 * leading ^ takes all others, and an = after that compares whole names. */
#pragma once

#include <stdbool.h>

/* `port` counts from 1, and is 0 for an interface. An empty list takes everything. */
bool nccl_list_takes(const char *list, const char *name, int port);
