#include "worker/apps/bert/text/learn/pairs.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/text/array.h"

struct pair_state {
    uint32_t first_occurrence;
    bool risen;
};

/* A link in a pair's list of words. Links are numbered from 1, and 0 ends a list. */
struct occurrence {
    uint32_t word, next;
};

/* A pair's count as it once was. Falls are found out only when the pair reaches the top. */
struct candidate {
    uint64_t count;
    uint32_t number;
};

static bool beats(struct candidate a, struct candidate b)
{
    return a.count != b.count ? a.count > b.count : a.number < b.number;
}

static bool heap_push(struct pairs *pairs, uint32_t number)
{
    struct candidate candidate = {pairs->counts.entries[number].count, number};
    if (candidate.count == 0)
        return true;
    if (!ARRAY_RESERVE(pairs->heap, pairs->heap_capacity, pairs->heap_size + 1))
        return false;
    size_t at = pairs->heap_size++;
    for (; at > 0 && beats(candidate, pairs->heap[(at - 1) / 2]); at = (at - 1) / 2)
        pairs->heap[at] = pairs->heap[(at - 1) / 2];
    pairs->heap[at] = candidate;
    return true;
}

static struct candidate heap_pop(struct pairs *pairs)
{
    struct candidate *heap = pairs->heap, top = heap[0], last = heap[--pairs->heap_size];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < pairs->heap_size; at = child) {
        child += child + 1 < pairs->heap_size && beats(heap[child + 1], heap[child]);
        if (!beats(heap[child], last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return top;
}

static bool note_occurrence(struct pairs *pairs, struct pair_state *state, uint32_t word)
{
    uint32_t link = pairs->free_occurrence;
    if (link)
        pairs->free_occurrence = pairs->occurrences[link - 1].next;
    else if (ARRAY_RESERVE(pairs->occurrences, pairs->occurrence_capacity,
                           pairs->occurrence_count + 1))
        link = (uint32_t)++pairs->occurrence_count;
    else
        return false;
    pairs->occurrences[link - 1] = (struct occurrence){word, state->first_occurrence};
    state->first_occurrence = link;
    return true;
}

static bool note_rise(struct pairs *pairs, uint32_t number)
{
    if (pairs->states[number].risen)
        return true;
    if (!ARRAY_RESERVE(pairs->risen, pairs->risen_capacity, pairs->risen_count + 1))
        return false;
    pairs->risen[pairs->risen_count++] = number;
    pairs->states[number].risen = true;
    return true;
}

enum status pairs_add(struct pairs *pairs, struct pair pair, uint32_t word, uint64_t count,
                      struct error *error)
{
    size_t known = pairs->counts.size;
    uint32_t number;
    if (!ARRAY_RESERVE(pairs->states, pairs->state_capacity, known + 1))
        return FAIL_MEMORY(error, "learning the vocabulary");
    TRY(tally_add(&pairs->counts, &pair, sizeof pair, count, &number, error));
    if (number == known)
        pairs->states[number] = (struct pair_state){0};
    if (!note_occurrence(pairs, &pairs->states[number], word) || !note_rise(pairs, number))
        return FAIL_MEMORY(error, "learning the vocabulary");
    return STATUS_OK;
}

enum status pairs_subtract(struct pairs *pairs, struct pair pair, uint64_t count,
                           struct error *error)
{
    uint32_t number;
    return tally_add(&pairs->counts, &pair, sizeof pair, -count, &number, error);
}

enum status pairs_take_commonest(struct pairs *pairs, struct commonest *commonest,
                                 struct error *error)
{
    while (pairs->risen_count > 0) {
        uint32_t number = pairs->risen[--pairs->risen_count];
        pairs->states[number].risen = false;
        if (!heap_push(pairs, number))
            return FAIL_MEMORY(error, "learning the vocabulary");
    }
    commonest->found = false;
    while (pairs->heap_size > 0 && !commonest->found) {
        struct candidate top = heap_pop(pairs);
        if (top.count == pairs->counts.entries[top.number].count) {
            commonest->found = true;
            memcpy(&commonest->pair, tally_text(&pairs->counts, top.number), sizeof(struct pair));
            commonest->next_occurrence = pairs->states[top.number].first_occurrence;
            pairs->states[top.number].first_occurrence = 0;
        } else if (!heap_push(pairs, top.number)) {
            return FAIL_MEMORY(error, "learning the vocabulary");
        }
    }
    return STATUS_OK;
}

bool pairs_next_word(struct pairs *pairs, struct commonest *commonest, uint32_t *word)
{
    uint32_t link = commonest->next_occurrence;
    if (!link)
        return false;
    struct occurrence *occurrence = &pairs->occurrences[link - 1];
    *word = occurrence->word;
    commonest->next_occurrence = occurrence->next;
    occurrence->next = pairs->free_occurrence;
    pairs->free_occurrence = link;
    return true;
}

void pairs_free(struct pairs *pairs)
{
    tally_free(&pairs->counts);
    free(pairs->states);
    free(pairs->occurrences);
    free(pairs->heap);
    free(pairs->risen);
}
