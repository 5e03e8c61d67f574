#include "common/base/descriptors.h"

#include <dirent.h>
#include <inttypes.h>
#include <sys/resource.h>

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
