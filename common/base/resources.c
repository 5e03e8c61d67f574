#include "common/base/resources.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct numbers {
    double first, second;
};

/* A number is NAN, which fmin() ignores, if it is missing or means "no limit", as max and -1 do. */
static struct numbers read_numbers(const char *group, const char *name)
{
    char path[2 * PATH_MAX], text[64] = "", *end = NULL;
    snprintf(path, sizeof path, "%s/%s", group, name);
    FILE *file = fopen(path, "re");
    if (file) {
        text[fread(text, 1, sizeof text - 1, file)] = '\0';
        fclose(file);
    }
    double first = strtod(text, &end), second = strtod(end, NULL);
    return (struct numbers){first > 0 ? first : NAN, second > 0 ? second : NAN};
}

static void apply_group(const char *group, struct cgroup_limits *limits)
{
    struct numbers quota = read_numbers(group, "cpu.max");
    limits->cores = fmin(limits->cores, quota.first / quota.second);
    limits->cores = fmin(limits->cores, read_numbers(group, "cpu.cfs_quota_us").first /
                                            read_numbers(group, "cpu.cfs_period_us").first);
    limits->memory_bytes = fmin(limits->memory_bytes, read_numbers(group, "memory.max").first);
    limits->memory_bytes =
        fmin(limits->memory_bytes, read_numbers(group, "memory.limit_in_bytes").first);
}

/* A line is ID:CONTROLLERS:PATH. A container may have its own group mounted as the root while the
 * path is still the host's, so going up through folders that do not exist finds that too. */
static void apply_line(char *line, const char *mount, struct cgroup_limits *limits)
{
    strsep(&line, ":");
    const char *controllers = strsep(&line, ":");
    if (!line)
        return;
    for (char *end = line + strcspn(line, "\n"); end; end = strrchr(line, '/')) {
        char group[PATH_MAX];
        *end = '\0';
        snprintf(group, sizeof group, "%s/%s%s", mount, controllers, line);
        apply_group(group, limits);
    }
}

struct cgroup_limits cgroup_limits_read(const char *listing, const char *mount)
{
    struct cgroup_limits limits = {INFINITY, INFINITY};
    FILE *file = fopen(listing, "re");
    if (!file)
        return limits;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);)
        apply_line(line, mount, &limits);
    fclose(file);
    return limits;
}

struct cgroup_limits cgroup_limits(void)
{
    return cgroup_limits_read("/proc/self/cgroup", "/sys/fs/cgroup");
}

int usable_cores(void)
{
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)fmin((double)cores, ceil(cgroup_limits().cores));
}

uint64_t usable_memory(void)
{
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (uint64_t)fmin(installed, cgroup_limits().memory_bytes);
}
