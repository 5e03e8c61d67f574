#include "worker/daemon/pinning.h"

#include <ctype.h>
#include <errno.h>
#include <hwloc/linux.h>
#include <stdio.h>
#include <string.h>

/* One for the training thread, and one for the threads that communicate beside it. */
static const int least_cores = 2;

void pinning_divide(hwloc_topology_t topology, const hwloc_cpuset_t *near, int count, int index,
                    hwloc_cpuset_t result)
{
    int sharers = 1, place = 0;
    for (int i = 0; i < count; i++) {
        if (i != index && hwloc_bitmap_isequal(near[i], near[index])) {
            sharers++;
            place += i < index;
        }
    }
    int cores = 0;
    hwloc_obj_t core = NULL;
    while ((core = hwloc_get_next_obj_covering_cpuset_by_type(topology, near[index], HWLOC_OBJ_CORE,
                                                              core)))
        cores++;

    hwloc_bitmap_copy(result, near[index]);
    if (cores < sharers * least_cores)
        return;
    for (int i = 0; i < cores; i++) {
        core =
            hwloc_get_next_obj_covering_cpuset_by_type(topology, near[index], HWLOC_OBJ_CORE, core);
        if (i * sharers / cores != place)
            hwloc_bitmap_andnot(result, result, core->cpuset);
    }
}

/* The usable CPUs beside a GPU; all usable ones if there are none, or the kernel does not say. */
static hwloc_cpuset_t cpus_near(const char *bus_id, hwloc_const_cpuset_t usable)
{
    char path[96];
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/local_cpus", bus_id);
    for (char *letter = path; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    hwloc_cpuset_t near = hwloc_bitmap_alloc();
    if (!bus_id[0] || hwloc_linux_read_path_as_cpumask(path, near) != 0 ||
        !hwloc_bitmap_intersects(near, usable))
        hwloc_bitmap_fill(near);
    hwloc_bitmap_and(near, near, usable);
    return near;
}

static void choose_near_gpu(hwloc_topology_t topology, const struct gpus *gpus, int count,
                            int local_rank, hwloc_cpuset_t cpus)
{
    hwloc_cpuset_t near[MAX_LOCAL_SIZE] = {0};
    for (int i = 0; i < count; i++)
        near[i] = cpus_near(gpus->count > 0 ? gpus->bus_ids[i % gpus->count] : "", cpus);
    pinning_divide(topology, near, count, local_rank, cpus);
    for (int i = 0; i < count; i++)
        hwloc_bitmap_free(near[i]);
}

/* Reads one of the lists that colons separate, or returns false if there are too few. */
static bool read_list(const char *lists, int index, hwloc_cpuset_t cpus)
{
    for (int i = 0; i < index && *lists; i++) {
        lists += strcspn(lists, ":");
        lists += *lists == ':';
    }
    char list[SETTING_LIST_SIZE];
    snprintf(list, sizeof list, "%.*s", (int)strcspn(lists, ":"), lists);
    return list[0] && hwloc_bitmap_list_sscanf(cpus, list) == 0;
}

static void choose(hwloc_topology_t topology, const struct settings *settings,
                   const struct gpus *gpus, int local_rank, hwloc_cpuset_t cpus)
{
    bool given = read_list(settings->cores_by_rank, local_rank, cpus);
    if (!given && settings->cores_by_rank[0])
        log_warning("BYTEPS_VISIBLE_CPU_CORES has no list for local rank %d", local_rank);
    if (!given)
        hwloc_get_cpubind(topology, cpus, 0);

    hwloc_cpuset_t avoided = hwloc_bitmap_alloc();
    if (read_list(settings->avoided_cores, 0, avoided))
        hwloc_bitmap_andnot(cpus, cpus, avoided);
    hwloc_bitmap_free(avoided);

    if (!given)
        choose_near_gpu(topology, gpus, settings->local_size, local_rank, cpus);
}

static void pin(hwloc_topology_t topology, const struct settings *settings, const struct gpus *gpus,
                int local_rank)
{
    hwloc_cpuset_t cpus = hwloc_bitmap_alloc();
    choose(topology, settings, gpus, local_rank, cpus);
    char list[256];
    hwloc_bitmap_list_snprintf(list, sizeof list, cpus);
    if (hwloc_set_cpubind(topology, cpus, 0) == 0)
        log_info("local rank %d runs on cores %s", local_rank, list);
    else
        log_warning("local rank %d is not pinned, since it may not use the cores '%s'", local_rank,
                    list);
    hwloc_bitmap_free(cpus);
}

void pinning_apply(const struct settings *settings, const struct gpus *gpus, int local_rank)
{
    bool has_choice = settings->local_size > 1 || gpus->count > 0 || settings->cores_by_rank[0] ||
                      settings->avoided_cores[0];
    if (!settings->pin || !has_choice)
        return;
    hwloc_topology_t topology = NULL;
    if (hwloc_topology_init(&topology) == 0 && hwloc_topology_load(topology) == 0)
        pin(topology, settings, gpus, local_rank);
    else
        log_warning("local rank %d is not pinned, since hwloc failed: %s", local_rank,
                    strerror(errno));
    if (topology)
        hwloc_topology_destroy(topology);
}
