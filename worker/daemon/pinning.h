/* Chooses the cores on which each of a machine's processes runs. A failure is only a warning. */
#pragma once

#include <hwloc.h>

#include "common/launch/gpus.h"
#include "common/settings/settings.h"

/* Pins the calling process, as `local_rank` of settings->local_size. */
void pinning_apply(const struct settings *settings, const struct gpus *gpus, int local_rank);

/* `near` holds, for each of `count` processes, the CPUs that it may use. Those with equal sets
 * divide the whole cores among them, unless that would leave one too few. */
void pinning_divide(hwloc_topology_t topology, const hwloc_cpuset_t *near, int count, int index,
                    hwloc_cpuset_t result);
