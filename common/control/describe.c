#include "common/control/describe.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/sum/sum.h"

enum {
    VARINT_BITS = 7,
    VARINT_MORE = 1 << VARINT_BITS,
};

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
    [COLLECTIVE_ALL_TO_ALL] = {"all_to_all", .rooted = false},
    [COLLECTIVE_BARRIER] = {"barrier", .rooted = false},
    [COLLECTIVE_VOTE] = {"vote", .rooted = false},
    [COLLECTIVE_PROBE] = {"probe", .rooted = false},
    [COLLECTIVE_START] = {"start", .rooted = false},
    [COLLECTIVE_SEND] = {"send", .rooted = false},
    [COLLECTIVE_RECEIVE] = {"recv", .rooted = false},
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

    char count[24] = ""; /* an all-to-all's are those of its messages */
    char reduction[16] = "";
    char root[32] = "";
    char wire[16] = "";
    if (description->collective != COLLECTIVE_ALL_TO_ALL)
        snprintf(count, sizeof count, "[%" PRIu64 "]", description->count);
    if (collectives[description->collective].reduces)
        snprintf(reduction, sizeof reduction, " (%s)", reduction_name(description->reduction));
    if (collectives[description->collective].rooted)
        snprintf(root, sizeof root, " with root %u", description->subject);
    if (description->wire != WIRE_EXACT)
        snprintf(wire, sizeof wire, " sent as %s", wire_name(description->wire));

    struct words words;
    snprintf(words.text, sizeof words.text, "%s%s of %s%s%s%s%s",
             collectives[description->collective].name, reduction, dtype_name(description->dtype),
             count, description->memory == MEMORY_DEVICE ? " on a GPU" : "", root, wire);
    return words;
}

static struct packed_shape shape_digest(const int64_t *sizes, uint32_t dimensions)
{
    uint64_t digest = scramble(dimensions);
    for (uint32_t i = 0; i < dimensions; i++)
        digest = scramble(digest + (uint64_t)sizes[i]);
    struct packed_shape shape;
    memcpy(shape.bytes, &digest, sizeof shape.bytes);
    shape.bytes[sizeof shape.bytes - 1] |= VARINT_MORE;
    return shape;
}

struct packed_shape shape_pack(const int64_t *sizes, uint32_t dimensions)
{
    struct packed_shape shape = {0};
    size_t used = 0;
    for (uint32_t i = 0; i < dimensions; i++) {
        for (uint64_t rest = (uint64_t)sizes[i] + 1; rest > 0; rest >>= VARINT_BITS) {
            if (used == sizeof shape.bytes)
                return shape_digest(sizes, dimensions);
            shape.bytes[used++] = rest % VARINT_MORE + (rest >= VARINT_MORE ? VARINT_MORE : 0);
        }
    }
    return shape;
}

static struct words describe_shape(const struct packed_shape *shape)
{
    if (shape->bytes[0] == 0)
        return (struct words){"none"};
    if (shape->bytes[sizeof shape->bytes - 1] >= VARINT_MORE)
        return (struct words){"one too long to show"};

    struct words words = {""};
    int length = 0;
    for (size_t i = 0; i < sizeof shape->bytes && shape->bytes[i];) {
        uint64_t size = 0;
        for (int shift = 0; shift == 0 || shape->bytes[i - 1] >= VARINT_MORE; shift += VARINT_BITS)
            size |= (uint64_t)(shape->bytes[i++] % VARINT_MORE) << shift;
        length += snprintf(words.text + length, sizeof words.text - length, "%s%" PRIu64,
                           length ? ", " : "[", size - 1);
    }
    words.text[length] = ']';
    return words;
}

struct words describe_shapes(const struct description *one, const struct description *other)
{
    struct words words = {""};
    if (one->collective == other->collective &&
        memcmp(&one->shape, &other->shape, sizeof one->shape) != 0)
        snprintf(words.text, sizeof words.text, "; the shapes differ: %.48s and %.48s",
                 describe_shape(&one->shape).text, describe_shape(&other->shape).text);
    return words;
}

void describe_mismatch(struct error *error, uint64_t sequence, const char *one,
                       const struct description *its, const char *other,
                       const struct description *others)
{
    error_set(error, STATUS_MISMATCH,
              "ranks disagree about collective %" PRIu64 ": %s issued %s, but %s issued %s%s",
              sequence + 1, one, describe(its).text, other, describe(others).text,
              describe_shapes(its, others).text);
}
