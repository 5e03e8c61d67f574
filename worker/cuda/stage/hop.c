#include "worker/cuda/stage/hop.h"

/* NCCL would sum 16-bit floats in 16 bits, and its min and max drop NaN. */
static enum dtype working_type(const struct step *step)
{
    size_t size = dtype_size(step->carried);
    if (dtype_is_integer(step->carried))
        return step->carried;
    if (step->reduction == REDUCE_MIN || step->reduction == REDUCE_MAX)
        return size == 8 ? DTYPE_I64 : DTYPE_I32;
    return size == 2 ? DTYPE_F32 : step->carried;
}

/* A working type is at most twice as wide as the carried one. */
uint64_t hop_scratch_bytes(const struct stage_params *params)
{
    return 2 * params->max_step_bytes;
}

static struct conversion conversion_of(void *output, enum dtype output_type, const void *input,
                                       enum dtype input_type, uint64_t count)
{
    return (struct conversion){output, input, output_type, input_type, .count = count};
}

/* A reduction of `count` elements, of which those beyond the step's are padding. NCCL's mean scales
 * before it sums, so ours is a sum that is divided afterwards. */
static struct hop start_reduction(const struct hop_site *site, const struct step *step,
                                  uint64_t count)
{
    struct hop hop = {
        .call.input = step->input,
        .call.dtype = working_type(step),
        .call.reduction = step->reduction == REDUCE_MEAN ? REDUCE_SUM : step->reduction,
    };
    if (hop.call.dtype != step->dtype || count != step->count) {
        hop.before =
            conversion_of(site->scratch, hop.call.dtype, step->input, step->dtype, step->count);
        hop.before.padding = count - step->count;
        hop.before.nan_is_least = step->reduction == REDUCE_MIN;
        hop.call.input = site->scratch;
    }
    return hop;
}

/* Puts the result in `output`, by way of `spare` if it must change its type. */
static void finish_reduction(struct hop *hop, const struct step *step, void *output,
                             enum dtype dtype, uint64_t count, void *spare)
{
    bool same_type = hop->call.dtype == dtype;
    bool divides = step->reduction == REDUCE_MEAN;
    hop->call.output = output && same_type ? output : spare;
    if (output && (divides || !same_type)) {
        hop->after = conversion_of(output, dtype, hop->call.output, hop->call.dtype, count);
        hop->after.divisor = divides ? step->divisor : 0;
    }
}

static struct collective_call broadcast(const struct step *step, void *output)
{
    return (struct collective_call){CALL_BROADCAST, step->input, output,
                                    step->count,    step->dtype, .root = step->source};
}

/* Reduces `count` elements of the inputs, from `start`, into `result`. */
static struct hop fold_bits(const struct hop_site *site, const struct step *step, void *result,
                            uint64_t start, uint64_t count)
{
    const char *part = site->scratch + start * dtype_size(step->dtype);
    struct hop hop = {
        .call = broadcast(step, site->scratch),
        .turns = site->local_size,
        .fold = conversion_of(result, step->dtype, part, step->dtype, count),
    };
    hop.fold.fold = step->reduction;
    return hop;
}

struct hop hop_to_slices(const struct hop_site *site, const struct step *step)
{
    uint64_t own_start = site->local_rank * step->slice_capacity;
    if (step->source != STEP_ALL) {
        const char *own = site->scratch + own_start * dtype_size(step->dtype);
        return (struct hop){
            .call = broadcast(step, site->scratch),
            .after = conversion_of(site->slice, step->carried, own, step->dtype, step->slice_count),
        };
    }
    if (reduction_is_bitwise(step->reduction))
        return fold_bits(site, step, site->slice, own_start, step->slice_count);
    struct hop hop = start_reduction(site, step, site->local_size * step->slice_capacity);
    hop.call.kind = CALL_REDUCE_SCATTER;
    hop.call.count = step->slice_capacity;
    finish_reduction(&hop, step, site->slice, step->carried, step->slice_count,
                     site->scratch + own_start * dtype_size(hop.call.dtype));
    return hop;
}

struct hop hop_from_slices(const struct hop_site *site, const struct step *step)
{
    struct hop hop = {.call = {CALL_ALLGATHER, site->slice, site->scratch, step->slice_capacity,
                               .dtype = step->carried}};
    if (!step->output)
        return hop;
    if (step->carried == step->dtype && step->count == site->local_size * step->slice_capacity)
        hop.call.output = step->output;
    else
        hop.after =
            conversion_of(step->output, step->dtype, site->scratch, step->carried, step->count);
    return hop;
}

/* Widening would double the bytes on the links, so here NCCL adds 16-bit floats in 16 bits. Their
 * mean is divided first, so that it cannot overflow. */
struct hop hop_across(const struct hop_site *site, const struct step *step, uint32_t job_size)
{
    uint64_t skipped = step->count * dtype_size(step->dtype), count = step->nccl_count;
    const char *input = (const char *)step->input + skipped;
    char *output = (char *)step->output + skipped;
    enum dtype summed = wire_dtype(step->wire, step->dtype);
    bool is_cast = summed != step->dtype, divides_first = step->is_mean && dtype_size(summed) == 2;

    struct hop hop = {
        .call = {CALL_ALLREDUCE, input, is_cast ? site->scratch : output, count, .dtype = summed}};
    if (is_cast || divides_first) {
        hop.before = conversion_of(site->scratch, summed, input, step->dtype, count);
        hop.call.input = site->scratch;
    }
    if (is_cast || (step->is_mean && !divides_first))
        hop.after = conversion_of(output, step->dtype, hop.call.output, summed, count);
    (divides_first ? &hop.before : &hop.after)->divisor = step->is_mean ? job_size : 0;
    return hop;
}

struct hop hop_to_outputs(const struct hop_site *site, const struct step *step)
{
    if (step->source != STEP_ALL)
        return (struct hop){.call = broadcast(step, step->output ? step->output : site->scratch)};
    if (reduction_is_bitwise(step->reduction)) {
        /* The output may be the input, which this rank has yet to send. */
        char *result = site->scratch + step->count * dtype_size(step->dtype);
        uint64_t count = step->output ? step->count : 0;
        struct hop hop = fold_bits(site, step, result, 0, count);
        hop.after = conversion_of(step->output, step->dtype, result, step->dtype, count);
        return hop;
    }
    struct hop hop = start_reduction(site, step, step->count);
    hop.call.kind = step->target == STEP_ALL ? CALL_ALLREDUCE : CALL_REDUCE;
    hop.call.root = step->target == STEP_ALL ? 0 : step->target;
    hop.call.count = step->count;
    finish_reduction(&hop, step, step->output, step->dtype, step->count, site->scratch);
    return hop;
}
