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

/* 0 unless a well-formed character that is not a control starts here. */
static size_t printable_length(const unsigned char *bytes)
{
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    if (bytes[0] < 0xc0 || bytes[0] > 0xf4)
        return bytes[0] >= ' ' && bytes[0] <= '~';
    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    uint32_t code = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= least[length] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

void make_printable(char *text)
{
    while (*text) {
        size_t length = printable_length((const unsigned char *)text);
        if (length == 0)
            *text = '?';
        text += max_u64(length, 1);
    }
}
