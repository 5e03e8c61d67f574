#include "worker/lib/intake/host_buffer.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/util.h"

enum {
    SMALLEST_PAGE = 4096
};

/* The kernel compares the word, or ORs zero into it atomically, and answers EFAULT where we would
 * get SIGSEGV. Unlike madvise() and process_vm_readv(), that also works on a driver's mappings,
 * such as pinned memory. */
static bool can_touch(const char *byte, bool writes)
{
    uintptr_t word = round_down((uintptr_t)byte, sizeof(uint32_t));
    int command = writes ? FUTEX_WAKE_OP_PRIVATE : FUTEX_CMP_REQUEUE_PRIVATE;
    int or_zero = FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0);
    return syscall(SYS_futex, word, command, 0, NULL, word, or_zero) >= 0 || errno != EFAULT;
}

static enum status check_buffer(const char *start, uint64_t bytes, bool is_output,
                                struct error *error)
{
    const char *role = is_output ? "output" : "input";
    if (!can_touch(start, is_output)) {
        if (can_touch(start, false))
            return FAIL(error, STATUS_ARGUMENT, "the output at %p is read-only", (void *)start);
        return FAIL(error, STATUS_ARGUMENT,
                    "the %s at %p is not in host memory; if it is on a GPU, set the options' "
                    "memory to GRADSUM_MEMORY_CUDA",
                    role, (void *)start);
    }
    bool is_one_page = (uintptr_t)start % SMALLEST_PAGE + bytes <= SMALLEST_PAGE;
    if (!is_one_page && !can_touch(start + bytes - 1, is_output))
        return FAIL(error, STATUS_ARGUMENT,
                    "the %s at %p is shorter than %" PRIu64 " bytes; are the count and type right?",
                    role, (void *)start, bytes);
    return STATUS_OK;
}

enum status host_buffers_check(const char *input, uint64_t input_bytes, char *output,
                               uint64_t output_bytes, struct error *error)
{
    if (input && (input != output || input_bytes > output_bytes))
        TRY(check_buffer(input, input_bytes, false, error));
    return output ? check_buffer(output, output_bytes, true, error) : STATUS_OK;
}
