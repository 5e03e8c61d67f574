#include "worker/apps/bert/text/learn/tally.h"

#include <stdlib.h>
#include <string.h>

/* For keys as short as words, a call would cost more than the hash. */
#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

#include "worker/apps/bert/text/array.h"

/* The string's slot, or the free one where it belongs. */
static uint32_t *find_slot(const struct tally *tally, const void *text, size_t length)
{
    for (uint64_t hash = XXH3_64bits(text, length);; hash++) {
        uint32_t *slot = &tally->slots[hash & (tally->slot_count - 1)];
        if (!*slot || (tally->entries[*slot - 1].length == length &&
                       memcmp(tally_text(tally, *slot - 1), text, length) == 0))
            return slot;
    }
}

static void fill_slots(struct tally *tally)
{
    memset(tally->slots, 0, tally->slot_count * sizeof *tally->slots);
    for (uint32_t i = 0; i < tally->size; i++)
        *find_slot(tally, tally_text(tally, i), tally->entries[i].length) = i + 1;
}

static bool grow_slots(struct tally *tally)
{
    if (!ARRAY_RESERVE(tally->slots, tally->slot_count, max_u64(2 * tally->slot_count, 1024)))
        return false;
    fill_slots(tally);
    return true;
}

static bool append_entry(struct tally *tally, const void *text, size_t length)
{
    if (tally->text_length + length > UINT32_MAX ||
        !ARRAY_RESERVE(tally->entries, tally->entry_capacity, tally->size + 1) ||
        !ARRAY_RESERVE(tally->text, tally->text_capacity, tally->text_length + length))
        return false;
    tally->entries[tally->size++] =
        (struct tally_entry){.start = (uint32_t)tally->text_length, .length = (uint32_t)length};
    memcpy(tally->text + tally->text_length, text, length);
    tally->text_length += length;
    return true;
}

enum status tally_add(struct tally *tally, const void *text, size_t length, uint64_t count,
                      uint32_t *number, struct error *error)
{
    if (2 * tally->size >= tally->slot_count && !grow_slots(tally))
        return FAIL_MEMORY(error, "counting words");
    uint32_t *slot = find_slot(tally, text, length);
    if (!*slot) {
        if (!append_entry(tally, text, length))
            return FAIL_MEMORY(error, "counting words");
        *slot = (uint32_t)tally->size;
    }
    *number = *slot - 1;
    tally->entries[*number].count += count;
    return STATUS_OK;
}

/* Where the search for `other`'s entry starts. */
static const uint32_t *first_slot(const struct tally *tally, const struct tally *other, size_t i)
{
    uint64_t hash = XXH3_64bits(tally_text(other, i), other->entries[i].length);
    return &tally->slots[hash & (tally->slot_count - 1)];
}

/* A look-up misses the cache three times: at the slot, the entry and the text. This starts one of
 * those loads for each of three later look-ups. */
static void look_ahead(const struct tally *tally, const struct tally *other, size_t i)
{
    const size_t step = 8;
    if (tally->size == 0 || i + 3 * step >= other->size)
        return;
    __builtin_prefetch(first_slot(tally, other, i + 3 * step));
    uint32_t later = *first_slot(tally, other, i + 2 * step),
             sooner = *first_slot(tally, other, i + step);
    __builtin_prefetch(&tally->entries[later - (later > 0)]);
    __builtin_prefetch(tally_text(tally, sooner - (sooner > 0)));
}

enum status tally_merge(struct tally *tally, const struct tally *other, struct error *error)
{
    for (size_t i = 0; i < other->size; i++) {
        uint32_t number;
        look_ahead(tally, other, i);
        TRY(tally_add(tally, tally_text(other, i), other->entries[i].length,
                      other->entries[i].count, &number, error));
    }
    return STATUS_OK;
}

void tally_clear(struct tally *tally)
{
    if (tally->size > 0)
        tally_forget(tally, UINT64_MAX);
}

void tally_forget(struct tally *tally, uint64_t count)
{
    size_t kept = 0;
    tally->text_length = 0;
    for (size_t i = 0; i < tally->size; i++) {
        struct tally_entry entry = tally->entries[i];
        if (entry.count <= count)
            continue;
        memmove(tally->text + tally->text_length, tally->text + entry.start, entry.length);
        entry.start = (uint32_t)tally->text_length;
        tally->text_length += entry.length;
        tally->entries[kept++] = entry;
    }
    tally->size = kept;
    fill_slots(tally);
}

void tally_free(struct tally *tally)
{
    free(tally->entries);
    free(tally->text);
    free(tally->slots);
}
