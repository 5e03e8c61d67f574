/* The choice among ports, which needs no verbs. */
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "common/net/verbs/ports.h"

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

static bool is_better(const struct port *one, const struct port *other)
{
    if (one->is_infiniband != other->is_infiniband)
        return one->is_infiniband;
    return one->gigabits > other->gigabits;
}

/* A slower port, or an Ethernet port beside InfiniBand, is most likely there for management. */
static enum status choose_best(const struct ports *all, struct ports *chosen, struct error *error)
{
    for (const struct port *port = all->items; port < all->items + all->count; port++) {
        if (port->problem[0] || (chosen->count > 0 && is_better(chosen->items, port)))
            continue;
        if (chosen->count > 0 && is_better(port, chosen->items))
            chosen->count = 0;
        chosen->items[chosen->count++] = *port;
    }
    if (chosen->count == 0)
        return FAIL(error, STATUS_SETTING, "has no RDMA port that works (%s: %s)",
                    all->items[0].name, all->items[0].problem);
    return STATUS_OK;
}

static void add_by_nearness(const struct ports *from, bool is_near, struct ports *chosen)
{
    for (uint32_t i = 0; i < from->count; i++) {
        if (from->items[i].is_near == is_near)
            chosen->items[chosen->count++] = from->items[i];
    }
}

/* A process with siblings leaves the far ports to them. */
enum status ports_choose(const struct ports *all, const struct settings *settings,
                         struct ports *chosen, struct error *error)
{
    struct ports fit = {.count = 0};
    TRY(settings->rdma_devices[0] ? choose_named(all, settings->rdma_devices, &fit, error)
                                  : choose_best(all, &fit, error));
    chosen->count = 0;
    add_by_nearness(&fit, true, chosen);
    if (chosen->count == 0 || settings->local_size <= 1)
        add_by_nearness(&fit, false, chosen);
    return STATUS_OK;
}
