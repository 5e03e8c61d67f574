#include "worker/apps/bench/operands.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "worker/apps/bench/pattern.h"

#define ALIGNMENT 256 /* as cudaMalloc() gives */

static uint64_t blocks_if(bool has_blocks, const struct operands *operands)
{
    return has_blocks ? (uint64_t)operands->comm->size : 1;
}

/* A total that overflows stays too large to be allocated. */
static void *place(uint64_t *used, char *memory, uint64_t bytes)
{
    uint64_t at = divide_up(min_u64(*used, INT64_MAX), ALIGNMENT) * ALIGNMENT;
    *used = at + min_u64(bytes, UINT64_MAX - at);
    return memory ? memory + at : NULL;
}

struct operands operands_lay_out(const struct request *request, const struct comm *comm,
                                 uint64_t bytes, void *memory)
{
    struct operands operands = {.request = request, .comm = comm};
    uint64_t width = element_size(request->dtype), used = 0;
    for (int i = 0; i < request->op_count; i++) {
        struct op_traits traits = op_traits_of(request->ops[i]);
        uint64_t blocks = op_blocks(request->ops[i], comm->size), count = bytes / width / blocks;
        uint64_t input_bytes = blocks_if(traits.input_blocks, &operands) * count * width;
        uint64_t output_bytes = blocks_if(traits.output_blocks, &operands) * count * width;
        void *input = place(&used, memory, input_bytes);
        void *output = traits.in_place ? input : place(&used, memory, output_bytes);
        operands.calls[i] = (struct op_call){request->ops[i], input, output, count};
        operands.whole_bytes = blocks * count * width;
    }
    operands.memory_bytes = used;
    return operands;
}

static struct tensor tensor_at(const struct operands *operands, void *data, uint64_t count)
{
    return (struct tensor){data, count, operands->request->dtype, .wire = operands->request->wire};
}

/* Calls that are in flight together have different data. */
static int64_t seed_of(int64_t round, int call)
{
    return round * OP_MOST_TOGETHER + call;
}

void operands_fill(const struct operands *operands, int64_t round)
{
    size_t width = element_size(operands->request->dtype);
    for (int i = 0; i < operands->request->op_count; i++) {
        const struct op_call *call = &operands->calls[i];
        struct op_traits traits = op_traits_of(call->kind);
        uint64_t count = blocks_if(traits.input_blocks, operands) * call->count;
        struct tensor input = tensor_at(operands, call->input, count);
        pattern_fill(&input, operands->comm->rank, operands->comm->size, seed_of(round, i));
        if (!traits.in_place) /* or what an earlier size left could pass for a result */
            memset(call->output, 0xff,
                   blocks_if(traits.output_blocks, operands) * call->count * width);
    }
}

/* Where a block of this rank's output comes from. */
static struct pattern_source source_of(const struct comm *comm, const struct op_call *call,
                                       int block)
{
    struct op_traits traits = op_traits_of(call->kind);
    uint64_t offset = traits.input_blocks ? (uint64_t)comm->rank * call->count : 0;
    if (traits.sums)
        return (struct pattern_source){0, comm->size, offset};
    return (struct pattern_source){traits.rooted ? OP_ROOT : block, 1, offset};
}

static bool check_call(const struct operands *operands, int index, int64_t round)
{
    const struct comm *comm = operands->comm;
    const struct op_call *call = &operands->calls[index];
    struct op_traits traits = op_traits_of(call->kind);
    if (traits.sums && traits.rooted && comm->rank != OP_ROOT)
        return true;
    for (int block = 0; block < (int)blocks_if(traits.output_blocks, operands); block++) {
        uint64_t first = (uint64_t)block * call->count;
        char *data = (char *)call->output + first * element_size(operands->request->dtype);
        struct tensor found = tensor_at(operands, data, call->count);
        uint64_t at =
            pattern_check(&found, source_of(comm, call, block), comm->size, seed_of(round, index));
        if (at == call->count)
            continue;
        log_error("rank %d got a wrong %s at element %" PRIu64 " in round %" PRId64, comm->rank,
                  traits.sums ? "sum" : "value", first + at, round);
        return false;
    }
    return true;
}

bool operands_check(const struct operands *operands, int64_t round)
{
    for (int i = 0; i < operands->request->op_count; i++) {
        if (!check_call(operands, i, round))
            return false;
    }
    return true;
}
