/* Counts strings in a hash table, and numbers them in the order of first sight. A tally belongs to
 * one thread, and starts zeroed. */
#pragma once

#include "common/base/status.h"

struct tally_entry {
    uint64_t count;
    uint32_t start, length; /* in the tally's `text` */
};

struct tally {
    struct tally_entry *entries;
    size_t size;
    char *text;
    size_t text_length;

    uint32_t *slots; /* an entry's number plus 1, or 0 */
    size_t slot_count, entry_capacity, text_capacity;
};

/* Adds `count` to the string's entry, which may be new, and gives its number. */
enum status tally_add(struct tally *tally, const void *text, size_t length, uint64_t count,
                      uint32_t *number, struct error *error);

/* Adds each entry of `other`, in its order. */
enum status tally_merge(struct tally *tally, const struct tally *other, struct error *error);

/* Forgets every entry, and keeps the memory. */
void tally_clear(struct tally *tally);

/* Forgets the entries counted `count` times or fewer, and renumbers the others. */
void tally_forget(struct tally *tally, uint64_t count);

void tally_free(struct tally *tally);

/* Valid until the tally next changes. */
static inline const char *tally_text(const struct tally *tally, size_t number)
{
    return tally->text + tally->entries[number].start;
}
