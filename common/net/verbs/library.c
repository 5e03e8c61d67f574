#include "common/net/verbs/library.h"

#include <dlfcn.h>
#include <string.h>

static const struct {
    const char *name;
    size_t offset;
} functions[] = {
#define IBV_ENTRY(name) {#name, offsetof(struct ibv, name)},
    IBV_FUNCTIONS(IBV_ENTRY)};

enum status ibv_load(struct ibv *ibv, struct error *error)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "cannot load libibverbs (%s); install libibverbs1 and ibverbs-providers",
                    dlerror());
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        void *function = dlsym(library, functions[i].name);
        if (!function)
            return FAIL(error, STATUS_UNSUPPORTED,
                        "has a libibverbs without %s; install rdma-core 32 or later",
                        functions[i].name);
        memcpy((char *)ibv + functions[i].offset, &function, sizeof function);
    }
    /* Older kernels need this for the drivers' own queues to outlast a fork. It fails if the
     * program has used verbs before, and our memory is kept from children in any case. */
    ibv->ibv_fork_init();
    return STATUS_OK;
}
