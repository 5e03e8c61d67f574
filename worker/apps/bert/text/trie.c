#include "worker/apps/bert/text/trie.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/text/array.h"

enum {
    BYTE_VALUES = 256
};

/* A node whose children are still to be placed, and the list of the strings that pass it. */
struct branch {
    uint32_t node, depth, first;
};

struct builder {
    struct trie *trie;
    const struct trie_strings *strings;
    uint32_t *next;    /* each string's successor in its list */
    size_t first_free; /* no cell before this is tried again */
    struct branch *branches;
    size_t branch_count, branch_capacity;

    /* The branch in hand: the bytes that follow it, and for each a list of strings. */
    uint8_t bytes[BYTE_VALUES];
    size_t byte_count;
    uint32_t lists[BYTE_VALUES];
};

static size_t length_of(const struct trie_strings *strings, uint32_t string)
{
    return strings->starts[string + 1] - strings->starts[string] - 1;
}

static bool extend(struct trie *trie, size_t size)
{
    if (size >= TRIE_NONE || !ARRAY_RESERVE(trie->cells, trie->capacity, size))
        return false;
    while (trie->size < size)
        trie->cells[trie->size++] = (struct trie_cell){0, TRIE_NONE, TRIE_NONE};
    return true;
}

static bool push(struct builder *builder, struct branch branch)
{
    if (!ARRAY_RESERVE(builder->branches, builder->branch_capacity, builder->branch_count + 1))
        return false;
    builder->branches[builder->branch_count++] = branch;
    return true;
}

static void hide(struct trie *trie, uint32_t string)
{
    if (trie->hidden_count++ == 0 || string < trie->first_hidden)
        trie->first_hidden = string;
}

static void end_string(struct trie *trie, uint32_t node, uint32_t string)
{
    uint32_t *kept = &trie->cells[node].string;
    if (node == TRIE_ROOT) {
        hide(trie, string);
    } else if (*kept == TRIE_NONE) {
        *kept = string;
    } else {
        hide(trie, (uint32_t)min_u64(*kept, string));
        *kept = (uint32_t)max_u64(*kept, string);
    }
}

static void sort_by_next_byte(struct builder *builder, struct branch branch)
{
    const struct trie_strings *strings = builder->strings;
    builder->byte_count = 0;
    for (uint32_t string = branch.first, next; string != TRIE_NONE; string = next) {
        next = builder->next[string];
        if (length_of(strings, string) == branch.depth) {
            end_string(builder->trie, branch.node, string);
            continue;
        }
        uint8_t byte = (uint8_t)strings->text[strings->starts[string] + branch.depth];
        if (builder->lists[byte] == TRIE_NONE)
            builder->bytes[builder->byte_count++] = byte;
        builder->next[string] = builder->lists[byte];
        builder->lists[byte] = string;
    }
}

static bool is_free(const struct trie *trie, size_t cell)
{
    return cell >= trie->size || trie->cells[cell].parent == TRIE_NONE;
}

static bool children_fit(const struct builder *builder, size_t base)
{
    for (size_t i = 0; i < builder->byte_count; i++) {
        if (!is_free(builder->trie, base + builder->bytes[i]))
            return false;
    }
    return true;
}

/* Taking the first place that fits keeps the nodes of a word close together. */
static size_t find_base(struct builder *builder)
{
    while (!is_free(builder->trie, builder->first_free))
        builder->first_free++;
    size_t base = builder->first_free - builder->bytes[0];
    while (!children_fit(builder, base))
        base++;
    return base;
}

static bool place_children(struct builder *builder, struct branch branch)
{
    struct trie *trie = builder->trie;
    size_t base = find_base(builder);
    if (!extend(trie, base + BYTE_VALUES))
        return false;
    trie->cells[branch.node].base = (uint32_t)base;
    for (size_t i = 0; i < builder->byte_count; i++) {
        uint8_t byte = builder->bytes[i];
        uint32_t child = (uint32_t)base + byte;
        trie->cells[child].parent = branch.node;
        if (!push(builder, (struct branch){child, branch.depth + 1, builder->lists[byte]}))
            return false;
        builder->lists[byte] = TRIE_NONE;
    }
    /* Old gaps are given up, or strings that never fill them would make each search longer. */
    builder->first_free = max_u64(builder->first_free + BYTE_VALUES, base) - BYTE_VALUES;
    return true;
}

static bool build(struct builder *builder)
{
    struct branch root = {TRIE_ROOT, 0, TRIE_NONE};
    for (uint32_t string = builder->strings->count; string-- > 0;) {
        if (length_of(builder->strings, string) > builder->strings->longest)
            continue;
        builder->next[string] = root.first;
        root.first = string;
    }
    if (!extend(builder->trie, BYTE_VALUES) || !push(builder, root))
        return false;
    while (builder->branch_count > 0) {
        struct branch branch = builder->branches[--builder->branch_count];
        sort_by_next_byte(builder, branch);
        if (builder->byte_count > 0 && !place_children(builder, branch))
            return false;
    }
    return true;
}

enum status trie_build(struct trie *trie, const struct trie_strings *strings, struct error *error)
{
    *trie = (struct trie){0};
    struct builder builder = {
        .trie = trie,
        .strings = strings,
        .next = calloc(strings->count + 1, sizeof *builder.next),
        /* Leaving the first cells empty keeps every base above 0, and the root nobody's child. */
        .first_free = BYTE_VALUES,
    };
    memset(builder.lists, 0xff, sizeof builder.lists);
    bool built = builder.next && build(&builder);
    free(builder.next);
    free(builder.branches);
    return built ? STATUS_OK : FAIL_MEMORY(error, "the vocabulary");
}

void trie_free(struct trie *trie)
{
    free(trie->cells);
}

uint32_t trie_find(const struct trie *trie, const char *text, size_t length)
{
    uint32_t node = TRIE_ROOT;
    for (size_t at = 0; at < length; at++) {
        uint32_t child = trie->cells[node].base + (uint8_t)text[at];
        if (trie->cells[child].parent != node)
            return TRIE_NONE;
        node = child;
    }
    return node;
}
