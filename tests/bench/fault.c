/* Linked into gradsum-bench, this spoils one bit of the last rank's second f32 push_pull: the
 * lowest, or in int8 the sign. */
#include "gradsum.h"

__typeof__(gradsum_push_pull) __real_gradsum_push_pull, __wrap_gradsum_push_pull;

gradsum_status __wrap_gradsum_push_pull(gradsum_context *context, const char *name,
                                        const void *input, void *output, uint64_t count,
                                        gradsum_dtype dtype, gradsum_op op,
                                        const gradsum_options *options, gradsum_handle **handle)
{
    static int calls;
    gradsum_status status =
        __real_gradsum_push_pull(context, name, input, output, count, dtype, op, options, handle);
    if (++calls == 2 && gradsum_rank(context) == gradsum_size(context) - 1)
        ((uint32_t *)output)[count - 1] ^= options->wire == GRADSUM_WIRE_INT8 ? 1U << 31 : 1;
    return status;
}
