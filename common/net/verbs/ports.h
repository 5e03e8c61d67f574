/* A host's RDMA ports, and the choice among them. Any thread may call. */
#pragma once

#include <sched.h>

#include "common/net/verbs/pci.h"
#include "common/settings/settings.h"

enum {
    MAX_PORTS = 32,
    SUBNET_BYTES = 8, /* at the start of a GID */
};

struct port {
    char device[64];
    uint8_t number;
    char name[72];     /* such as "mlx5_0:1" */
    char problem[256]; /* why it cannot be used, and the remedy; empty if it can */
    bool is_infiniband;
    bool needs_grh;       /* a global route header, even within its subnet */
    bool has_own_address; /* the one that this node advertises */
    double gigabits;
    uint8_t mtu; /* enum ibv_mtu */
    uint32_t max_message_bytes;
    uint16_t lid;
    uint16_t manager_lid; /* tells InfiniBand subnets apart that keep the default prefix */
    int gid_index;
    uint8_t gid[16];
    char pci_path[PCI_PATH_SIZE];
    int numa_node;   /* negative if that is unknown */
    cpu_set_t cores; /* those of that node that this process may run on */
};

struct ports {
    struct port items[MAX_PORTS];
    uint32_t count;
};

/* Lists every port, the one with `address` first, and picks its GID. `address` may be empty. It is
 * an error if there is no device, or no way to use one. */
enum status ports_find(struct ports *ports, const struct settings *settings, const char *address,
                       struct error *error);

/* The ports over which a process spreads its lanes, in the order in which lanes take them. */
enum status ports_choose(const struct ports *all, const struct settings *settings,
                         const struct gpu_paths *gpus, struct ports *chosen, struct error *error);

/* Thread i of `thread_count` serves lanes i, i + thread_count and so on, and lane j takes port j,
 * round and round. Gives the cores beside a thread's ports. False if those are not all on one node,
 * or if that has too few cores for its threads. */
bool ports_place_thread(const struct ports *chosen, uint32_t lane_count, uint32_t thread_count,
                        uint32_t thread, cpu_set_t *cores);

bool ports_have(const struct ports *ports, const struct port *port);

/* Words such as "RoCE, 100 Gbit/s, MTU 4096, GID 3 (::ffff:10.0.0.7)". */
void port_describe(const struct port *port, char *text, size_t size);
