#include "common/control/describe.h"

#include <inttypes.h>
#include <stdio.h>

static const struct {
    const char *name;
    bool reduces;
    bool rooted;
} collectives[COLLECTIVE_COUNT] = {
    [COLLECTIVE_PUSH_PULL] = {"push_pull", .reduces = true},
    [COLLECTIVE_ALLREDUCE] = {"allreduce", .reduces = true},
    [COLLECTIVE_REDUCE] = {"reduce", .reduces = true, .rooted = true},
    [COLLECTIVE_REDUCE_SCATTER] = {"reduce_scatter", .reduces = true},
    [COLLECTIVE_BROADCAST] = {"broadcast", .rooted = true},
    [COLLECTIVE_ALLGATHER] = {"allgather", .rooted = false},
    [COLLECTIVE_GATHER] = {"gather", .rooted = true},
    [COLLECTIVE_SCATTER] = {"scatter", .rooted = true},
    [COLLECTIVE_BARRIER] = {"barrier", .rooted = false},
    [COLLECTIVE_VOTE] = {"vote", .rooted = false},
    [COLLECTIVE_PROBE] = {"probe", .rooted = false},
    [COLLECTIVE_START] = {"start", .rooted = false},
};

bool collective_reduces(enum collective collective)
{
    return collectives[collective].reduces;
}

struct words describe(const struct description *description)
{
    if (description->collective >= COLLECTIVE_COUNT || description->dtype >= DTYPE_COUNT ||
        description->reduction >= REDUCE_COUNT || description->wire >= WIRE_COUNT)
        return (struct words){"an unknown operation"};
    if (description->collective == COLLECTIVE_BARRIER)
        return (struct words){"barrier"};

    char reduction[16] = "";
    char root[32] = "";
    char wire[16] = "";
    if (collectives[description->collective].reduces)
        snprintf(reduction, sizeof reduction, " (%s)", reduction_name(description->reduction));
    if (collectives[description->collective].rooted)
        snprintf(root, sizeof root, " with root %u", description->subject);
    if (description->wire != WIRE_EXACT)
        snprintf(wire, sizeof wire, " sent as %s", wire_name(description->wire));

    struct words words;
    snprintf(words.text, sizeof words.text, "%s%s of %s[%" PRIu64 "]%s%s%s",
             collectives[description->collective].name, reduction, dtype_name(description->dtype),
             description->count, description->memory == MEMORY_DEVICE ? " on a GPU" : "", root,
             wire);
    return words;
}

void describe_mismatch(struct error *error, uint64_t sequence, const char *one,
                       const struct description *its, const char *other,
                       const struct description *others)
{
    error_set(error, STATUS_MISMATCH,
              "ranks disagree about collective %" PRIu64 ": %s issued %s, but %s issued %s",
              sequence + 1, one, describe(its).text, other, describe(others).text);
}
