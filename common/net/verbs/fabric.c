#include "common/net/verbs/fabric.h"

#include <errno.h>
#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/net/verbs/memlock.h"
#include "common/net/verbs/nic.h"

enum status nic_fail(const struct nic *nic, const char *attempt, struct error *error)
{
    bool lacks_memory = errno == ENOMEM || errno == EPERM;
    uint64_t lockable = lacks_memory ? memlock_raise_limit() : MEMLOCK_UNLIMITED;
    if (lockable == MEMLOCK_UNLIMITED)
        return FAIL_ERRNO(error, "cannot %s on %s", attempt, nic->port->name);
    return FAIL(error, STATUS_SYSTEM,
                "cannot %s on %s, as it may lock only %" PRIu64 " KiB of memory; " MEMLOCK_REMEDY,
                attempt, nic->port->name, lockable / KIB);
}

enum status nic_register(const struct nic *nic, void *memory, size_t bytes, int access,
                         struct ibv_mr **key, struct error *error)
{
    char attempt[64];
    snprintf(attempt, sizeof attempt, "register %" PRIu64 " KiB", divide_up(bytes, KIB));
    /* Nothing is read before its completion, so PCI may reorder the writes. Some hosts reach only a
     * fraction of the rate otherwise. Where the flag is unknown, it is ignored. */
    *key = nic->ibv->ibv_reg_mr_iova2(nic->domain, memory, bytes, (uintptr_t)memory,
                                      access | IBV_ACCESS_RELAXED_ORDERING);
    return *key ? STATUS_OK : nic_fail(nic, attempt, error);
}

/* Ranges that overlap count as equal. */
static int compare_ranges(const void *one, const void *other)
{
    const struct region *a = one, *b = other;
    if ((uintptr_t)a->start + a->bytes <= (uintptr_t)b->start)
        return -1;
    return (uintptr_t)b->start + b->bytes <= (uintptr_t)a->start;
}

static struct region *region_at(const struct fabric *fabric, const void *byte)
{
    struct region wanted; /* the keys are many, and not compared */
    wanted.start = byte;
    wanted.bytes = 1;
    struct region **found = tfind(&wanted, &fabric->regions, compare_ranges);
    return found ? *found : NULL;
}

static bool covers(const struct region *region, const void *start, size_t bytes)
{
    uintptr_t offset = region ? (uintptr_t)start - (uintptr_t)region->start : 0;
    return region && !region->is_withdrawn && offset < region->bytes &&
           bytes <= region->bytes - offset;
}

struct region *region_find(struct fabric *fabric, struct region **recent, const void *start,
                           size_t bytes)
{
    if (covers(*recent, start, bytes))
        return *recent;
    region_release(fabric, *recent);
    pthread_rwlock_rdlock(&fabric->lock);
    *recent = region_at(fabric, start);
    if (*recent)
        (*recent)->holders++;
    pthread_rwlock_unlock(&fabric->lock);
    return covers(*recent, start, bytes) ? *recent : NULL;
}

void region_release(struct fabric *fabric, struct region *region)
{
    if (!region || --region->holders > 0)
        return;
    for (uint32_t i = 0; i < fabric->ports.count && region->keys[i]; i++)
        fabric->ibv.ibv_dereg_mr(region->keys[i]);
    free(region);
}

static enum status add_region(struct fabric *fabric, struct region *region, struct error *error)
{
    /* Without the right to write, older kernels would pin the shared page of zeros in place of each
     * page that has yet to be touched. */
    int access = IBV_ACCESS_LOCAL_WRITE | (region->exposed ? IBV_ACCESS_REMOTE_WRITE : 0);
    for (uint32_t i = 0; i < fabric->ports.count; i++)
        TRY(nic_register(&fabric->nics[i], (void *)region->start, region->bytes, access,
                         &region->keys[i], error));
    pthread_rwlock_wrlock(&fabric->lock);
    bool added = tsearch(region, &fabric->regions, compare_ranges);
    pthread_rwlock_unlock(&fabric->lock);
    return added ? STATUS_OK : FAIL_MEMORY(error, "registering memory");
}

static enum status enrol(struct fabric *fabric, void *memory, size_t bytes, bool exposed,
                         struct error *error)
{
    if (!fabric || bytes == 0)
        return STATUS_OK;
    struct region *region = malloc(sizeof *region);
    if (!region)
        return FAIL_MEMORY(error, "registering memory");
    *region = (struct region){.start = memory, .bytes = bytes, .exposed = exposed, .holders = 1};
    enum status status = add_region(fabric, region, error);
    if (status != STATUS_OK)
        region_release(fabric, region);
    return status;
}

enum status fabric_register(struct fabric *fabric, void *memory, size_t bytes, struct error *error)
{
    return enrol(fabric, memory, bytes, false, error);
}

enum status fabric_expose(struct fabric *fabric, void *memory, size_t bytes, struct error *error)
{
    return enrol(fabric, memory, bytes, true, error);
}

void fabric_withdraw(struct fabric *fabric, void *memory)
{
    if (!fabric)
        return;
    pthread_rwlock_wrlock(&fabric->lock);
    struct region *region = region_at(fabric, memory);
    if (region) {
        tdelete(region, &fabric->regions, compare_ranges);
        region->is_withdrawn = true;
    }
    pthread_rwlock_unlock(&fabric->lock);
    region_release(fabric, region);
}

static enum status open_nic(struct nic *nic, struct error *error)
{
    struct ibv_device **devices = nic->ibv->ibv_get_device_list(NULL);
    errno = ENODEV;
    for (size_t i = 0; devices && devices[i]; i++) {
        if (strcmp(devices[i]->name, nic->port->device) == 0)
            nic->context = nic->ibv->ibv_open_device(devices[i]);
    }
    if (nic->context && nic->ibv->ibv_query_device(nic->context, &nic->limits) == 0)
        nic->domain = nic->ibv->ibv_alloc_pd(nic->context);
    enum status status = nic->domain ? nic_watch(nic, error) : nic_fail(nic, "start RDMA", error);
    if (devices)
        nic->ibv->ibv_free_device_list(devices);
    return status;
}

enum status fabric_open(const struct settings *settings, const char *address, struct reporter owner,
                        struct fabric **created, struct error *error)
{
    struct fabric *fabric = *created = calloc(1, sizeof *fabric);
    if (!fabric)
        return FAIL_MEMORY(error, "the RDMA devices");
    fabric->settings = settings;
    fabric->owner = owner;
    pthread_rwlock_init(&fabric->lock, NULL);

    struct ports all;
    struct gpu_paths gpus;
    TRY(ibv_load(&fabric->ibv, error));
    TRY(ports_find(&all, settings, address, error));
    pci_find_gpus(settings, &gpus);
    TRY(ports_choose(&all, settings, &gpus, &fabric->ports, error));

    /* Under a limit, a job could start and then fail at its first large tensor. */
    uint64_t lockable = memlock_raise_limit();
    if (lockable != MEMLOCK_UNLIMITED && !settings_require_rdma(settings))
        return FAIL(error, STATUS_SETTING,
                    "may lock only %" PRIu64 " KiB of memory; " MEMLOCK_REMEDY, lockable / KIB);
    for (uint32_t i = 0; i < fabric->ports.count; i++) {
        char words[160];
        fabric->nics[i] = (struct nic){&fabric->ibv, &fabric->ports.items[i], .fabric = fabric};
        TRY(open_nic(&fabric->nics[i], error));
        port_describe(&fabric->ports.items[i], words, sizeof words);
        log_info("chose %s: %s", fabric->ports.items[i].name, words);
    }
    return STATUS_OK;
}

const struct ports *fabric_ports(const struct fabric *fabric)
{
    return fabric ? &fabric->ports : NULL;
}

void fabric_close(struct fabric *fabric)
{
    if (!fabric)
        return;
    for (struct nic *nic = fabric->nics; nic < fabric->nics + fabric->ports.count; nic++) {
        if (nic->domain) {
            loop_unwatch(fabric->owner.loop, nic->context->async_fd);
            log_info("%s sent %" PRIu64 " bytes of payload with no copy, and %" PRIu64
                     " with one; %" PRIu64 " landed in GPU staging",
                     nic->port->name, nic->direct_bytes, nic->copied_bytes, nic->landed_bytes);
            fabric->ibv.ibv_dealloc_pd(nic->domain);
        }
        if (nic->context)
            fabric->ibv.ibv_close_device(nic->context);
    }
    pthread_rwlock_destroy(&fabric->lock);
    free(fabric);
}
