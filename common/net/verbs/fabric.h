/* A process's RDMA devices, and the memory that they can send from without a copy. It outlives
 * every connection. A process without RDMA has NULL for its fabric, which every call allows. */
#pragma once

#include "common/net/transport/transport.h"
#include "common/net/verbs/ports.h"

/* `address` is this node's. The settings are borrowed. `owner` hears of the devices' failures, and
 * only its loop opens and closes the fabric while that runs. STATUS_UNSUPPORTED means that no
 * device is in sight. On failure too, the caller closes it. */
enum status fabric_open(const struct settings *settings, const char *address, struct reporter owner,
                        struct fabric **created, struct error *error);
void fabric_close(struct fabric *fabric);

/* Those that it has chosen; NULL without a fabric. */
const struct ports *fabric_ports(const struct fabric *fabric);

/* The one that a connection with this `rail` takes, or NULL. */
static inline const struct port *fabric_port(const struct fabric *fabric, uint32_t rail)
{
    const struct ports *ports = fabric_ports(fabric);
    return ports ? &ports->items[rail % ports->count] : NULL;
}

/* From any thread. Payloads in other memory are copied before they are sent. Ranges do not overlap,
 * and each is withdrawn before it is freed. Withdrawing one that is not registered does nothing. */
enum status fabric_register(struct fabric *fabric, void *memory, size_t bytes, struct error *error);
void fabric_withdraw(struct fabric *fabric, void *memory);

/* Registers memory that servers may write results into, and that is withdrawn like any other. A
 * process exposes one range at most while its connections last. */
enum status fabric_expose(struct fabric *fabric, void *memory, size_t bytes, struct error *error);

extern const struct transport verbs_transport;
