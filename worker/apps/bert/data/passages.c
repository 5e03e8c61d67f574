#include "worker/apps/bert/data/passages.h"

#include <stdlib.h>

/* Half a byte of index for each document, and a short walk from the nearest entry. */
enum {
    DOCUMENTS_PER_ENTRY = 32
};

struct index_entry {
    uint64_t first_passage;
    uint32_t shard, document;
};

static uint32_t passages_in(const struct passages *passages, struct span document)
{
    if (document.length < PASSAGE_MIN_TOKENS)
        return 0;
    return (document.length - 1) / passages->max_length + 1;
}

static void index_shard(struct passages *passages, uint32_t index)
{
    const struct shard *shard = &passages->corpus->shards[index];
    for (uint32_t document = 0; document < shard->header->document_count; document++) {
        if (document % DOCUMENTS_PER_ENTRY == 0)
            passages->entries[passages->entry_count++] =
                (struct index_entry){passages->count, index, document};
        passages->count += passages_in(passages, shard_document(shard, document));
    }
}

enum status passages_init(struct passages *passages, const struct corpus *corpus,
                          uint32_t max_length, struct error *error)
{
    size_t most = corpus->document_count / DOCUMENTS_PER_ENTRY + corpus->shard_count;
    *passages = (struct passages){
        .corpus = corpus,
        .max_length = max_length,
        .entries = calloc(most, sizeof *passages->entries),
    };
    if (!passages->entries)
        return FAIL_MEMORY(error, "the index of samples");
    for (uint32_t shard = 0; shard < corpus->shard_count; shard++)
        index_shard(passages, shard);
    if (passages->count == 0)
        return FAIL(error, STATUS_ARGUMENT, "%s gives no samples: every document is one token",
                    corpus->folder);
    return STATUS_OK;
}

void passages_free(struct passages *passages)
{
    free(passages->entries);
}

static const struct index_entry *last_entry_up_to(const struct passages *passages, uint64_t number)
{
    size_t low = 0, high = passages->entry_count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (passages->entries[middle].first_passage <= number)
            low = middle;
        else
            high = middle;
    }
    return &passages->entries[low];
}

struct passage passages_get(const struct passages *passages, uint64_t number)
{
    const struct index_entry *entry = last_entry_up_to(passages, number);
    const struct shard *shard = &passages->corpus->shards[entry->shard];
    uint64_t part = number - entry->first_passage;
    for (uint32_t index = entry->document;; index++) {
        struct span document = shard_document(shard, index);
        uint32_t parts = passages_in(passages, document);
        if (part < parts) {
            uint32_t from = (uint32_t)(part * document.length / parts);
            uint32_t to = (uint32_t)((part + 1) * document.length / parts);
            return (struct passage){shard, {document.start + from, to - from}, document};
        }
        part -= parts;
    }
}
