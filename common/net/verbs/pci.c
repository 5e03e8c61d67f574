#include "common/net/verbs/pci.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEVELS_IN_CPU = 2 /* the root complex and its port */
};

void pci_path_of(const char *link, char path[PCI_PATH_SIZE])
{
    char whole[PATH_MAX];
    const char *root = realpath(link, whole) ? strstr(whole, "/pci") : NULL;
    snprintf(path, PCI_PATH_SIZE, "%s", root ? root + 1 : "");
}

int pci_closeness(const char *one, const char *other)
{
    int levels = 0;
    for (; *one && *one == *other; one++, other++)
        levels += *one == '/';
    return levels > LEVELS_IN_CPU ? levels - LEVELS_IN_CPU : 0;
}

/* A list with too few GPUs for the machine's processes is a launcher's, for this one alone. Its
 * numbers may then count only the GPUs that the process is allowed to see. */
static int own_index(const struct settings *settings)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int own = settings->local_rank;
    for (int i = 0; i < settings->local_size; i++) {
        char *end = NULL;
        long index = list ? strtol(list, &end, 10) : -1;
        if (index < 0 || index >= MAX_LOCAL_SIZE || end == list)
            return settings->local_rank;
        own = i == settings->local_rank ? (int)index : own;
        list = end + (*end == ',');
    }
    return own;
}

/* CUDA numbers GPUs of one model in the order of their bus ids, which is also glob's. */
void pci_find_gpus(const struct settings *settings, struct gpu_paths *gpus)
{
    glob_t found = {0};
    glob("/proc/driver/nvidia/gpus/*", 0, NULL, &found);
    gpus->count = (int)min_u64(found.gl_pathc, MAX_LOCAL_SIZE);
    for (int i = 0; i < gpus->count; i++) {
        char link[PATH_MAX];
        snprintf(link, sizeof link, "/sys/bus/pci/devices%s", strrchr(found.gl_pathv[i], '/'));
        pci_path_of(link, gpus->items[i]);
    }
    gpus->own = gpus->count > 0 ? own_index(settings) % gpus->count : 0;
    globfree(&found);
}
