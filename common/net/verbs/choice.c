/* The choice among ports, which needs no verbs. */
#include <arpa/inet.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/net/verbs/ports.h"
#include "common/settings/nccl_list.h"

void port_describe(const struct port *port, char *text, size_t size)
{
    char gid[INET6_ADDRSTRLEN];
    char lid[16] = "";
    inet_ntop(AF_INET6, port->gid, gid, sizeof gid);
    if (port->is_infiniband)
        snprintf(lid, sizeof lid, "LID %u, ", port->lid);
    snprintf(text, size, "%s, %g Gbit/s, MTU %d, %sGID %d (%s)",
             port->is_infiniband ? "InfiniBand" : "RoCE", port->gigabits, 128 << port->mtu, lid,
             port->gid_index, gid);
}

static bool is_called(const char *name, const char *word, size_t length)
{
    return strlen(name) == length && strncmp(name, word, length) == 0;
}

/* A device's name stands for those of its ports that work. */
static enum status add_named(const struct ports *all, const char *word, size_t length,
                             struct ports *chosen, struct error *error)
{
    const struct port *named = NULL;
    uint32_t before = chosen->count;
    for (const struct port *port = all->items; port < all->items + all->count; port++) {
        if (!is_called(port->device, word, length) && !is_called(port->name, word, length))
            continue;
        named = port;
        if (!port->problem[0] && chosen->count < MAX_PORTS)
            chosen->items[chosen->count++] = *port;
    }
    if (!named)
        return FAIL(error, STATUS_SETTING,
                    "has no RDMA device '%.*s', which GRADSUM_RDMA_DEVICES names; `gradsum doctor` "
                    "lists those that it has",
                    (int)length, word);
    if (chosen->count == before)
        return FAIL(error, STATUS_SETTING, "cannot use the RDMA port %s: %s", named->name,
                    named->problem);
    return STATUS_OK;
}

static enum status choose_named(const struct ports *all, const char *list, struct ports *chosen,
                                struct error *error)
{
    do {
        size_t length = strcspn(list, ",");
        TRY(add_named(all, list, length, chosen, error));
        list += length;
    } while (*list++);
    return STATUS_OK;
}

/* What the scores below look at. */
struct host {
    const struct ports *ports; /* those that are still in the running */
    const struct settings *settings;
    const struct gpu_paths *gpus;
};

typedef double score(const struct host *host, const struct port *port);

static void keep_best(struct host *host, struct ports *ports, score *rate)
{
    double scores[MAX_PORTS], best = 0;
    uint32_t count = ports->count;
    host->ports = ports;
    for (uint32_t i = 0; i < count; i++) {
        scores[i] = rate(host, &ports->items[i]);
        best = fmax(best, scores[i]);
    }
    ports->count = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (scores[i] == best)
            ports->items[ports->count++] = ports->items[i];
    }
}

/* A list that takes no port at all was meant for other machines. */
static double is_listed(const struct host *host, const struct port *port)
{
    return nccl_list_takes(host->settings->nccl.devices, port->device, port->number);
}

static double works(const struct host *host, const struct port *port)
{
    (void)host;
    return !port->problem[0];
}

/* A slower port, or an Ethernet port beside InfiniBand, is most likely there for management. */
static double speed(const struct host *host, const struct port *port)
{
    (void)host;
    return port->gigabits + 1e6 * port->is_infiniband;
}

/* One that is as fast, but beside no GPU, is there for storage. */
static double is_beside_a_gpu(const struct host *host, const struct port *port)
{
    for (int i = 0; i < host->gpus->count; i++) {
        if (pci_closeness(port->pci_path, host->gpus->items[i]) > 0)
            return 1;
    }
    return 0;
}

static bool share_subnet(const struct port *one, const struct port *other)
{
    return one->manager_lid == other->manager_lid &&
           memcmp(one->gid, other->gid, SUBNET_BYTES) == 0;
}

/* Where GPUs do not tell, the InfiniBand subnet with the most ports is the one for computing. RoCE
 * is routed, and often has a subnet for each port. */
static double subnet_size(const struct host *host, const struct port *port)
{
    uint32_t size = 0, first = 0;
    if (!port->is_infiniband || is_beside_a_gpu(host, port) > 0)
        return 0;
    for (uint32_t i = host->ports->count; i-- > 0;) {
        if (share_subnet(port, &host->ports->items[i])) {
            size++;
            first = i;
        }
    }
    return size * MAX_PORTS - first;
}

static enum status choose_best(struct host *host, struct ports *fit, struct error *error)
{
    static score *const scores[] = {is_listed, works, speed, is_beside_a_gpu, subnet_size};
    for (size_t i = 0; i < COUNT_OF(scores); i++)
        keep_best(host, fit, scores[i]);
    if (fit->items[0].problem[0])
        return FAIL(error, STATUS_SETTING, "has no RDMA port that works (%s: %s)",
                    fit->items[0].name, fit->items[0].problem);
    return STATUS_OK;
}

/* A shared PCI switch counts for more than a shared NUMA node. */
static double nearness(const struct host *host, const struct port *port)
{
    const struct gpu_paths *gpus = host->gpus;
    int closeness = gpus->count > 0 ? pci_closeness(port->pci_path, gpus->items[gpus->own]) : 0;
    return closeness > 0 ? 1 + closeness : CPU_COUNT(&port->cores) > 0;
}

bool ports_have(const struct ports *ports, const struct port *port)
{
    for (uint32_t i = 0; i < ports->count; i++) {
        if (strcmp(ports->items[i].name, port->name) == 0)
            return true;
    }
    return false;
}

/* A process with siblings leaves the far ports to them. */
enum status ports_choose(const struct ports *all, const struct settings *settings,
                         const struct gpu_paths *gpus, struct ports *chosen, struct error *error)
{
    struct host host = {.settings = settings, .gpus = gpus};
    struct ports fit = *all;
    if (settings->rdma_devices[0])
        fit.count = 0;
    TRY(settings->rdma_devices[0] ? choose_named(all, settings->rdma_devices, &fit, error)
                                  : choose_best(&host, &fit, error));
    *chosen = fit;
    keep_best(&host, chosen, nearness);
    for (uint32_t i = 0; settings->local_size <= 1 && i < fit.count; i++) {
        if (!ports_have(chosen, &fit.items[i]))
            chosen->items[chosen->count++] = fit.items[i];
    }
    return STATUS_OK;
}

/* NULL unless they are all beside the same cores. */
static const cpu_set_t *cores_of_lanes(const struct ports *chosen, uint32_t first, uint32_t end,
                                       uint32_t step)
{
    const cpu_set_t *cores = &chosen->items[first % chosen->count].cores;
    for (uint32_t lane = first; lane < end; lane += step) {
        if (!CPU_EQUAL(cores, &chosen->items[lane % chosen->count].cores))
            return NULL;
    }
    return cores;
}

bool ports_place_thread(const struct ports *chosen, uint32_t lane_count, uint32_t thread_count,
                        uint32_t thread, cpu_set_t *cores)
{
    const cpu_set_t *own = cores_of_lanes(chosen, thread, lane_count, thread_count);
    int sharers = 0;
    for (uint32_t i = 0; own && i < thread_count; i++) {
        const cpu_set_t *others = cores_of_lanes(chosen, i, lane_count, thread_count);
        sharers += others && CPU_EQUAL(own, others);
    }
    if (!own || sharers > CPU_COUNT(own))
        return false;
    *cores = *own;
    return true;
}
