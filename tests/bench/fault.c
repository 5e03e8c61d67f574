/* Linked into gradsum-bench, this spoils one bit of the last element of a result, on the last rank
 * that has one: in the second f32 push_pull, and in each blocking collective but an allreduce. It
 * is the lowest bit, or in int8 the sign. In onebit it is the last block's sign. */
#include "gradsum.h"

#define WRAP(name) __typeof__(gradsum_##name) __real_gradsum_##name, __wrap_gradsum_##name

WRAP(push_pull);
WRAP(reduce);
WRAP(reduce_scatter);
WRAP(broadcast);
WRAP(allgather);
WRAP(all_to_all);

static void spoil(void *output, uint64_t count, const gradsum_options *options)
{
    for (int i = options->wire == GRADSUM_WIRE_ONEBIT ? 64 : 1; i > 0; i--)
        ((uint32_t *)output)[count - i] ^= options->wire >= GRADSUM_WIRE_INT8 ? 1U << 31 : 1;
}

static void spoil_last_rank(const gradsum_context *context, void *output, uint64_t count,
                            const gradsum_options *options, gradsum_handle **handle)
{
    if (!handle && gradsum_rank(context) == gradsum_size(context) - 1)
        spoil(output, count, options);
}

gradsum_status __wrap_gradsum_push_pull(gradsum_context *context, const char *name,
                                        const void *input, void *output, uint64_t count,
                                        gradsum_dtype dtype, gradsum_op op,
                                        const gradsum_options *options, gradsum_handle **handle)
{
    static int calls;
    gradsum_status status =
        __real_gradsum_push_pull(context, name, input, output, count, dtype, op, options, handle);
    if (++calls == 2)
        spoil_last_rank(context, output, count, options, handle);
    return status;
}

gradsum_status __wrap_gradsum_reduce(gradsum_context *context, const void *input, void *output,
                                     uint64_t count, gradsum_dtype dtype, gradsum_op op, int root,
                                     const gradsum_options *options, gradsum_handle **handle)
{
    gradsum_status status =
        __real_gradsum_reduce(context, input, output, count, dtype, op, root, options, handle);
    if (gradsum_rank(context) == root)
        spoil(output, count, options);
    return status;
}

gradsum_status __wrap_gradsum_reduce_scatter(gradsum_context *context, const void *input,
                                             void *output, uint64_t count, gradsum_dtype dtype,
                                             gradsum_op op, const gradsum_options *options,
                                             gradsum_handle **handle)
{
    gradsum_status status =
        __real_gradsum_reduce_scatter(context, input, output, count, dtype, op, options, handle);
    spoil_last_rank(context, output, count, options, handle);
    return status;
}

gradsum_status __wrap_gradsum_broadcast(gradsum_context *context, void *buffer, uint64_t count,
                                        gradsum_dtype dtype, int root,
                                        const gradsum_options *options, gradsum_handle **handle)
{
    gradsum_status status =
        __real_gradsum_broadcast(context, buffer, count, dtype, root, options, handle);
    spoil_last_rank(context, buffer, count, options, handle);
    return status;
}

gradsum_status __wrap_gradsum_allgather(gradsum_context *context, const void *input, void *output,
                                        uint64_t count, gradsum_dtype dtype,
                                        const gradsum_options *options, gradsum_handle **handle)
{
    gradsum_status status =
        __real_gradsum_allgather(context, input, output, count, dtype, options, handle);
    spoil_last_rank(context, output, count * gradsum_size(context), options, handle);
    return status;
}

gradsum_status __wrap_gradsum_all_to_all(gradsum_context *context, const void *input, void *output,
                                         uint64_t count, gradsum_dtype dtype,
                                         const gradsum_options *options, gradsum_handle **handle)
{
    gradsum_status status =
        __real_gradsum_all_to_all(context, input, output, count, dtype, options, handle);
    spoil_last_rank(context, output, count * gradsum_size(context), options, handle);
    return status;
}
