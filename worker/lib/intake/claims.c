#include "worker/lib/intake/claims.h"

#include <search.h>

#include "common/base/util.h"

/* Spans that overlap count as equal. */
static int compare_spans(const void *one, const void *other)
{
    const struct span *a = one, *b = other;
    return (a->start >= b->end) - (a->end <= b->start);
}

static struct span span_of(const void *buffer, uint64_t bytes)
{
    return (struct span){(uintptr_t)buffer, buffer ? (uintptr_t)buffer + bytes : 0};
}

struct claim claim_of(const void *input, uint64_t input_bytes, const void *output,
                      uint64_t output_bytes)
{
    struct span in = span_of(input, input_bytes), out = span_of(output, output_bytes);
    if (!input || !output)
        return (struct claim){.spans = {input ? in : out}};
    if (compare_spans(&in, &out) == 0)
        return (struct claim){.spans = {input_bytes > output_bytes ? in : out}};
    return (struct claim){.spans = {in, out}};
}

enum status claims_take(struct claims *claims, struct claim *claim, struct error *error)
{
    for (; claim->held < COUNT_OF(claim->spans) && claim->spans[claim->held].end; claim->held++) {
        struct span *span = &claim->spans[claim->held];
        struct span **holder = tsearch(span, &claims->spans, compare_spans);
        if (!holder)
            return FAIL_MEMORY(error, "pending operations");
        if (*holder != span)
            return STATUS_PENDING;
    }
    return STATUS_OK;
}

void claims_drop(struct claims *claims, struct claim *claim)
{
    while (claim->held > 0)
        tdelete(&claim->spans[--claim->held], &claims->spans, compare_spans);
}
