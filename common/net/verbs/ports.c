#include "common/net/verbs/ports.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/net/verbs/library.h"

#define PROBLEM(port, ...) snprintf((port)->problem, sizeof(port)->problem, __VA_ARGS__)

struct search {
    struct ibv ibv;
    int gid_index;       /* the one asked for, or SETTING_UNSET */
    struct in6_addr own; /* the node's address, as a GID would hold it */
    struct ports *ports;
};

/* Sysfs lists the cores as in "0-15,32-47". A device that has no list is as near as any. */
static bool is_near(const struct ibv_device *device)
{
    char path[PATH_MAX];
    char list[1024] = "";
    cpu_set_t cores;
    snprintf(path, sizeof path, "%s/device/local_cpulist", device->ibdev_path);
    FILE *file = fopen(path, "re");
    bool known = file && fgets(list, sizeof list, file);
    if (file)
        fclose(file);
    if (!known || sched_getaffinity(0, sizeof cores, &cores) != 0)
        return true;

    char *at = list;
    do {
        long first = strtol(at, &at, 10);
        long last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long core = first; core <= last && core < CPU_SETSIZE; core++) {
            if (CPU_ISSET(core, &cores))
                return true;
        }
    } while (*at++ == ',');
    return false;
}

/* Both are given as one set bit. */
static double gigabits(const struct ibv_port_attr *attributes)
{
    static const double speeds[] = {0, 2.5, 5, 10, 10, 14, 25, 50, 100};
    static const int widths[] = {0, 1, 4, 8, 12, 2, 0, 0, 0};
    return speeds[ffs(attributes->active_speed)] * widths[ffs(attributes->active_width)];
}

/* 0 for a GID that is of no use: RoCE v1 and link-local addresses do not cross a router. */
static int merit(const struct search *search, const struct ibv_gid_entry *entry)
{
    struct in6_addr address;
    memcpy(&address, entry->gid.raw, sizeof address);
    if (search->gid_index != SETTING_UNSET)
        return (int)entry->gid_index == search->gid_index;
    if (entry->gid_type == IBV_GID_TYPE_IB)
        return entry->gid_index == 0;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2 || IN6_IS_ADDR_LINKLOCAL(&address))
        return 0;
    if (IN6_ARE_ADDR_EQUAL(&address, &search->own))
        return 3;
    return IN6_IS_ADDR_V4MAPPED(&address) ? 2 : 1;
}

static void pick_gid(const struct search *search, struct ibv_context *context, int table_size,
                     struct port *port)
{
    int best = 0;
    for (int i = 0; i < table_size; i++) {
        struct ibv_gid_entry entry;
        if (search->ibv._ibv_query_gid_ex(context, port->number, i, &entry, 0, sizeof entry) != 0 ||
            merit(search, &entry) <= best)
            continue;
        best = merit(search, &entry);
        port->gid_index = i;
        port->has_own_address = memcmp(entry.gid.raw, &search->own, sizeof search->own) == 0;
        memcpy(port->gid, entry.gid.raw, sizeof port->gid);
    }
    if (best == 0 && search->gid_index != SETTING_UNSET)
        PROBLEM(port, "it has no GID %d; correct GRADSUM_RDMA_GID_INDEX, or unset it",
                search->gid_index);
    else if (best == 0)
        PROBLEM(port, "it has no RoCE v2 address; give its network interface an IP address, or "
                      "set GRADSUM_RDMA_GID_INDEX");
}

static void examine_port(const struct search *search, struct ibv_context *context,
                         struct port *port)
{
    struct ibv_port_attr attributes = {0};
    if (search->ibv.ibv_query_port(context, port->number, (void *)&attributes) != 0) {
        PROBLEM(port, "it does not answer; look for its driver's errors in dmesg");
        return;
    }
    port->is_infiniband = attributes.link_layer != IBV_LINK_LAYER_ETHERNET;
    port->gigabits = gigabits(&attributes);
    port->mtu = attributes.active_mtu;
    port->max_message_bytes = attributes.max_msg_sz;
    port->lid = attributes.lid;
    if (attributes.state == IBV_PORT_ACTIVE)
        pick_gid(search, context, attributes.gid_tbl_len, port);
    else if (port->is_infiniband && attributes.state != IBV_PORT_DOWN)
        PROBLEM(port, "it has a link but is not active; start a subnet manager, such as opensm");
    else
        PROBLEM(port, "it is down; check its cable%s",
                port->is_infiniband ? " and the switch" : ", and bring its network interface up");
}

static void examine_device(const struct search *search, struct ibv_device *device)
{
    struct ibv_device_attr attributes = {.phys_port_cnt = 1};
    struct ibv_context *context = search->ibv.ibv_open_device(device);
    int cause = context ? search->ibv.ibv_query_device(context, &attributes) : errno;
    struct ports *ports = search->ports;
    for (int number = 1; number <= attributes.phys_port_cnt && ports->count < MAX_PORTS; number++) {
        struct port *port = &ports->items[ports->count++];
        *port = (struct port){.number = (uint8_t)number, .is_near = is_near(device)};
        snprintf(port->device, sizeof port->device, "%s", device->name);
        snprintf(port->name, sizeof port->name, "%s:%u", device->name, port->number);
        if (!context || cause)
            PROBLEM(port,
                    "it cannot be opened (%s); allow access to /dev/infiniband, and raise "
                    "`ulimit -l`",
                    strerror(cause));
        else if (device->transport_type != IBV_TRANSPORT_IB)
            PROBLEM(port, "it is neither InfiniBand nor RoCE; use TCP over it");
        else
            examine_port(search, context, port);
    }
    if (context)
        search->ibv.ibv_close_device(context);
}

/* By name, so that hosts of one kind put a lane's two ends on the same rail. */
static int compare_ports(const void *one, const void *other)
{
    const struct port *a = one, *b = other;
    if (a->has_own_address != b->has_own_address)
        return b->has_own_address - a->has_own_address;
    return strverscmp(a->name, b->name);
}

enum status ports_find(struct ports *ports, const struct settings *settings, const char *address,
                       struct error *error)
{
    struct search search = {.gid_index = settings->rdma_gid_index, .ports = ports};
    char mapped[INET6_ADDRSTRLEN];
    snprintf(mapped, sizeof mapped, "%s%s", strchr(address, ':') ? "" : "::ffff:", address);
    inet_pton(AF_INET6, mapped, &search.own);
    TRY(ibv_load(&search.ibv, error));

    ports->count = 0;
    struct ibv_device **devices = search.ibv.ibv_get_device_list(NULL);
    for (size_t i = 0; devices && devices[i]; i++)
        examine_device(&search, devices[i]);
    if (devices)
        search.ibv.ibv_free_device_list(devices);
    if (ports->count == 0)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "has no RDMA device; load its driver and ib_uverbs, install "
                    "ibverbs-providers, and pass /dev/infiniband into a container");

    qsort(ports->items, ports->count, sizeof *ports->items, compare_ports);
    return STATUS_OK;
}
