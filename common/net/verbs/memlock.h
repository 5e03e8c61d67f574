/* The limit on locked memory, against which all that is registered with a NIC counts. */
#pragma once

#include <linux/capability.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MEMLOCK_UNLIMITED ((uint64_t)RLIM_INFINITY)
#define MEMLOCK_REMEDY \
    "set `ulimit -l unlimited` (systemd: LimitMEMLOCK=infinity; Docker: --ulimit memlock=-1)"

/* Returns the bytes that the process may lock. Only the hard limit is the administrator's. */
static inline uint64_t memlock_raise_limit(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    syscall(SYS_capget, &header, sets);
    return sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK) ? MEMLOCK_UNLIMITED : limit.rlim_max;
}
