/* The computer, the cores that a rank is pinned to, and its container each set a limit. Each limit
 * is divided among the ranks that it applies to, and the least part counts. */
#include "worker/apps/bert/train/ranks/resources.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/base/resources.h"

/* Digests that are equal for ranks that share the thing. */
struct place {
    uint64_t computer, affinity, container;
};

struct sharers {
    int computer, affinity, container;
};

static uint64_t digest_file(const char *path, uint64_t seed)
{
    char text[4096];
    FILE *file = fopen(path, "re");
    if (!file)
        return seed;
    size_t size = fread(text, 1, sizeof text, file);
    fclose(file);
    return XXH3_64bits_withSeed(text, size, seed);
}

/* Containers on one computer have names of their own, but share its kernel's boot id. */
static uint64_t identify_computer(void)
{
    uint64_t id = digest_file("/proc/sys/kernel/random/boot_id", 0);
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    return id ? id : XXH3_64bits(name, sizeof name);
}

/* With a cgroup namespace of its own, every container calls its group "/". */
static uint64_t identify_container(uint64_t computer)
{
    char space[64] = "";
    if (readlink("/proc/self/ns/cgroup", space, sizeof space) < 0)
        space[0] = '\0';
    return digest_file("/proc/self/cgroup", XXH3_64bits_withSeed(space, sizeof space, computer));
}

static enum status count_sharers(struct job *job, const cpu_set_t *affinity,
                                 struct sharers *sharers, struct error *error)
{
    struct place own = {.computer = identify_computer()};
    own.affinity = XXH3_64bits_withSeed(affinity, sizeof *affinity, own.computer);
    own.container = identify_container(own.computer);
    void *all;
    TRY(job_gather(job, &own, sizeof own, &all, error));
    *sharers = (struct sharers){0};
    for (int rank = 0; rank < job->size; rank++) {
        const struct place *other = (const struct place *)all + rank;
        sharers->computer += other->computer == own.computer;
        sharers->affinity += other->affinity == own.affinity;
        sharers->container += other->container == own.container;
    }
    free(all);
    /* Slurm gives each of a machine's processes a group, below the one that has the limits. */
    sharers->container = (int)max_u64(sharers->container, job->local_size);
    return STATUS_OK;
}

enum status rank_resources_find(struct job *job, struct rank_resources *resources,
                                struct error *error)
{
    cpu_set_t affinity;
    if (sched_getaffinity(0, sizeof affinity, &affinity) != 0)
        memset(&affinity, 0xff, sizeof affinity);
    struct sharers sharers;
    TRY(count_sharers(job, &affinity, &sharers, error));

    struct cgroup_limits container = cgroup_limits();
    double cores = (double)sysconf(_SC_NPROCESSORS_ONLN) / sharers.computer;
    cores = fmin(cores, (double)CPU_COUNT(&affinity) / sharers.affinity);
    cores = fmin(cores, ceil(container.cores) / sharers.container);
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    double bytes = fmin(installed / sharers.computer, container.memory_bytes / sharers.container);
    *resources = (struct rank_resources){(int)fmax(cores, 1), (uint64_t)bytes};
    return STATUS_OK;
}
