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

enum {
    AMAZON = 0x1d0f /* as a vendor */
};

struct search {
    struct ibv ibv;
    const struct settings *settings;
    struct in6_addr own; /* the node's address, as a GID would hold it */
    struct ports *ports;
};

/* False if the device has no such file in sysfs. */
static bool read_line(const struct ibv_device *device, const char *name, char *line, int size)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", device->ibdev_path, name);
    FILE *file = fopen(path, "re");
    bool is_read = file && fgets(line, size, file);
    if (file)
        fclose(file);
    return is_read;
}

/* Sysfs lists the cores as in "0-15,32-47". A device that has no list is beside them all. */
static void locate_port(const struct ibv_device *device, struct port *port)
{
    char list[1024];
    bool has_node = read_line(device, "device/numa_node", list, sizeof list);
    port->numa_node = has_node ? (int)strtol(list, NULL, 10) : -1;
    sched_getaffinity(0, sizeof port->cores, &port->cores);
    if (!read_line(device, "device/local_cpulist", list, sizeof list))
        return;

    cpu_set_t listed = {0};
    char *at = list;
    do {
        long first = strtol(at, &at, 10);
        long last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long core = first; core <= last && core < CPU_SETSIZE; core++)
            CPU_SET(core, &listed);
    } while (*at++ == ',');
    CPU_AND(&port->cores, &port->cores, &listed);
}

/* From words such as "800 Gb/sec (4X XDR)". ibv_query_port() knows no speed beyond NDR. */
static double gigabits(const struct ibv_device *device, int number)
{
    char name[32], words[64];
    snprintf(name, sizeof name, "ports/%d/rate", number);
    return read_line(device, name, words, sizeof words) ? strtod(words, NULL) : 0;
}

/* Sites export NCCL's index on InfiniBand too, where it has no effect. */
static int wanted_gid(const struct settings *settings, const struct port *port)
{
    bool takes_nccls = settings->rdma_gid_index == SETTING_UNSET && !port->is_infiniband;
    return takes_nccls ? settings->nccl.gid_index : settings->rdma_gid_index;
}

/* 0 for a GID that is of no use: RoCE v1 and link-local addresses do not cross a router. */
static int merit(const struct search *search, const struct ibv_gid_entry *entry)
{
    struct in6_addr address;
    memcpy(&address, entry->gid.raw, sizeof address);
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
    int wanted = wanted_gid(search->settings, port), best = 0;
    for (int i = 0; i < table_size; i++) {
        struct ibv_gid_entry entry;
        if (search->ibv._ibv_query_gid_ex(context, port->number, i, &entry, 0, sizeof entry) != 0)
            continue;
        int own = i == wanted ? INT_MAX : merit(search, &entry);
        if (own <= best)
            continue;
        best = own;
        port->gid_index = i;
        port->has_own_address = memcmp(entry.gid.raw, &search->own, sizeof search->own) == 0;
        memcpy(port->gid, entry.gid.raw, sizeof port->gid);
    }
    if (best != INT_MAX && search->settings->rdma_gid_index != SETTING_UNSET)
        PROBLEM(port, "it has no GID %d; correct GRADSUM_RDMA_GID_INDEX, or unset it", wanted);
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
    port->needs_grh = attributes.flags & IBV_QPF_GRH_REQUIRED;
    port->mtu = attributes.active_mtu;
    port->max_message_bytes = attributes.max_msg_sz;
    port->lid = attributes.lid;
    port->manager_lid = attributes.sm_lid;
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
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s/device", device->ibdev_path);
    for (int number = 1; number <= attributes.phys_port_cnt && ports->count < MAX_PORTS; number++) {
        struct port *port = &ports->items[ports->count++];
        *port = (struct port){.number = (uint8_t)number, .gigabits = gigabits(device, number)};
        locate_port(device, port);
        pci_path_of(link, port->pci_path);
        snprintf(port->device, sizeof port->device, "%s", device->name);
        snprintf(port->name, sizeof port->name, "%s:%u", device->name, port->number);
        if (!context || cause)
            PROBLEM(port,
                    "it cannot be opened (%s); allow access to /dev/infiniband, and raise "
                    "`ulimit -l`",
                    strerror(cause));
        else if (attributes.vendor_id == AMAZON)
            PROBLEM(port, "it is an EFA, which has no reliable connections; use TCP");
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
    struct search search = {.settings = settings, .ports = ports};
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
