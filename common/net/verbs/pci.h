/* Where devices sit in a host's PCI tree, as sysfs shows it. Any thread may call. */
#pragma once

#include "common/settings/settings.h"

enum {
    PCI_PATH_SIZE = 160
};

/* A path names the root complex and every bridge, as in "pci0000:15/0000:15:01.0/0000:16:00.0". */
struct gpu_paths {
    char items[MAX_LOCAL_SIZE][PCI_PATH_SIZE];
    int count;
    int own; /* the one that this process is likely to use */
};

/* `link` leads to a device's folder in sysfs. The path is empty unless that is on PCI. */
void pci_path_of(const char *link, char path[PCI_PATH_SIZE]);

/* How many bridges of PCI switches lie above both devices; 0 if they meet only in a CPU. */
int pci_closeness(const char *one, const char *other);

/* It loads no driver, since that would keep the process's children from using CUDA. */
void pci_find_gpus(const struct settings *settings, struct gpu_paths *gpus);
