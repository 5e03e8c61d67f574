#include "common/base/descriptors.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

/* Linux has no O_CLOFORK. The signal for O_ASYNC, which is never sent without that flag, serves as
 * a mark that ends with the descriptor. */
enum {
    PRIVATE_MARK = SIGURG
};

static atomic_int highest_private = -1;

int descriptor_mark_private(int fd)
{
    for (int seen = highest_private; seen < fd;)
        atomic_compare_exchange_weak(&highest_private, &seen, fd);
    if (fd >= 0)
        fcntl(fd, F_SETSIG, PRIVATE_MARK);
    return fd;
}

void descriptors_close_private(void)
{
    for (int fd = atomic_exchange(&highest_private, -1); fd >= 0; fd--) {
        if (fcntl(fd, F_GETSIG) == PRIVATE_MARK)
            close(fd);
    }
}

static uint64_t count_open_descriptors(void)
{
    uint64_t count = 0;
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

enum status descriptors_reserve(uint64_t count, struct error *error)
{
    enum {
        SPARE = 16
    };
    uint64_t needed = count_open_descriptors() + count + SPARE;
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed)
        return STATUS_OK;
    if (limit.rlim_max < needed)
        return FAIL(error, STATUS_SYSTEM,
                    "needs %" PRIu64 " open files but may have %" PRIu64 "; raise `ulimit -n`",
                    needed, (uint64_t)limit.rlim_max);
    limit.rlim_cur = min_u64(limit.rlim_cur + needed, limit.rlim_max);
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0)
        return FAIL_ERRNO(error, "cannot raise the limit on open files");
    return STATUS_OK;
}
