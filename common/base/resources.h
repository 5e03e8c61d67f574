/* The cores and memory that this process may use. In a container or a Slurm job they are those of
 * its control groups, not the host's. */
#pragma once

#include <stdint.h>

/* What control groups allow all of their processes together; INFINITY where none sets a limit. */
struct cgroup_limits {
    double cores;
    double memory_bytes;
};

/* The least limits of the groups that `listing` names, as /proc/self/cgroup does, and of their
 * parents. `mount` stands for /sys/fs/cgroup. Both versions of cgroups are read. */
struct cgroup_limits cgroup_limits_read(const char *listing, const char *mount);

/* Those of this process. */
struct cgroup_limits cgroup_limits(void);

/* The cores that it may run on, but no more than its CPU quota rounded up. At least 1. */
int usable_cores(void);

uint64_t usable_memory(void);
