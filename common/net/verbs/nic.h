/* The inside of a fabric, for the files of the verbs transport. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/net/conn.h"
#include "common/net/verbs/library.h"
#include "common/net/verbs/ports.h"
#include "common/settings/settings.h"

/* An open port. Only the thread that makes and destroys connections changes it. */
struct nic {
    const struct ibv *ibv;
    const struct port *port;
    const struct fabric *fabric;
    struct watch events;
    struct ibv_context *context;
    struct ibv_device_attr limits;
    struct ibv_pd *domain;
    struct poller *pollers;
    uint64_t direct_bytes; /* of payload, over the connections that have ended */
    uint64_t copied_bytes;
    uint64_t landed_bytes; /* received into exposed memory */
};

/* Memory that is registered with each NIC. When an acknowledgement is lost, a NIC reads a payload
 * again although its result has arrived. So each send holds its region, and with that the pages. */
struct region {
    const char *start;
    size_t bytes;
    bool exposed; /* to writes by peers */
    atomic_bool is_withdrawn;
    atomic_size_t holders;
    struct ibv_mr *keys[MAX_PORTS]; /* in the order of the NICs */
};

struct fabric {
    const struct settings *settings;
    struct reporter owner;
    struct ibv ibv;
    struct ports ports;
    struct nic nics[MAX_PORTS]; /* one for each of the ports */
    pthread_rwlock_t lock;
    void *regions; /* a search tree, under the lock */
};

/* For a call that failed with errno set: the cause, and the remedy if it is the usual one. */
enum status nic_fail(const struct nic *nic, const char *attempt, struct error *error);

/* Has the owner's loop read the device's asynchronous events. */
enum status nic_watch(struct nic *nic, struct error *error);

/* For a failure of the device, after which no connection on it can work. Any thread may call. */
void nic_report_failure(const struct nic *nic, const char *cause);

bool nic_is_down(const struct nic *nic);

enum status nic_register(const struct nic *nic, void *memory, size_t bytes, int access,
                         struct ibv_mr **key, struct error *error);

/* The region in which all of the range lies, or NULL. `*recent` holds the caller's last find, so
 * that most calls take no lock. It starts as NULL, and the caller releases it. Any thread may call.
 */
struct region *region_find(struct fabric *fabric, struct region **recent, const void *start,
                           size_t bytes);
void region_release(struct fabric *fabric, struct region *region);
