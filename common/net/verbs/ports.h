/* A host's RDMA ports, and the choice among them. Any thread may call. */
#pragma once

#include "common/settings/settings.h"

#define MEMLOCK_REMEDY \
    "set `ulimit -l unlimited` (systemd: LimitMEMLOCK=infinity; Docker: --ulimit memlock=-1)"

enum {
    MAX_PORTS = 32
};

struct port {
    char device[64];
    uint8_t number;
    char name[72];     /* such as "mlx5_0:1" */
    char problem[256]; /* why it cannot be used, and the remedy; empty if it can */
    bool is_infiniband;
    bool is_near;         /* to the cores that this process may run on */
    bool has_own_address; /* the one that this node advertises */
    double gigabits;
    uint8_t mtu; /* enum ibv_mtu */
    uint32_t max_message_bytes;
    uint16_t lid;
    int gid_index;
    uint8_t gid[16];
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
                         struct ports *chosen, struct error *error);

/* Words such as "RoCE, 100 Gbit/s, MTU 4096, GID 3 (::ffff:10.0.0.7)". */
void port_describe(const struct port *port, char *text, size_t size);
