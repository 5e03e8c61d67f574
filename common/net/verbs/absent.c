/* Takes the place of the verbs transport in a build without libibverbs's header. No fabric can be
 * opened, so nothing is ever registered or connected. */
#include "common/net/verbs/fabric.h"

static enum status refuse(struct error *error)
{
    return FAIL(error, STATUS_UNSUPPORTED,
                "was built without RDMA; install libibverbs-dev and build with -Drdma=enabled");
}

enum status ports_find(struct ports *ports, const struct settings *settings, const char *address,
                       struct error *error)
{
    (void)ports, (void)settings, (void)address;
    return refuse(error);
}

enum status fabric_open(const struct settings *settings, const char *address, struct reporter owner,
                        struct fabric **created, struct error *error)
{
    (void)settings, (void)address, (void)owner, (void)created;
    return refuse(error);
}

const struct ports *fabric_ports(const struct fabric *fabric)
{
    (void)fabric;
    return NULL;
}

void fabric_close(struct fabric *fabric)
{
    (void)fabric;
}

enum status fabric_register(struct fabric *fabric, void *memory, size_t bytes, struct error *error)
{
    (void)fabric, (void)memory, (void)bytes, (void)error;
    return STATUS_OK;
}

enum status fabric_expose(struct fabric *fabric, void *memory, size_t bytes, struct error *error)
{
    return fabric_register(fabric, memory, bytes, error);
}

void fabric_withdraw(struct fabric *fabric, void *memory)
{
    (void)fabric, (void)memory;
}

const struct transport verbs_transport = {0};
