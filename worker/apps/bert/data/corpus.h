/* A prepared corpus: a folder that holds a manifest, a vocabulary and shards. Any thread may
 * read an open corpus. */
#pragma once

#include "worker/apps/bert/data/shard.h"
#include "worker/apps/bert/data/tokenizer/files.h"
#include "worker/apps/bert/text/vocabulary.h"

#define CORPUS_MANIFEST "corpus.json"
#define CORPUS_VOCABULARY VOCABULARY_FILE

struct corpus {
    const char *folder; /* the caller's */
    struct vocabulary vocabulary;
    bool cased;
    unsigned traits; /* that its text has, or may have */
    uint64_t vocabulary_digest;
    uint64_t digest; /* of the vocabulary and every token */

    struct shard *shards;
    uint64_t *shard_starts; /* the tokens before each shard */
    size_t shard_count;
    uint64_t token_count, document_count;

    /* The tokenizer of the model that is being continued, if there is one, which is saved with it.
     * It gives this text the same ids. Only the thread that opened the corpus may use it. */
    struct vocabulary inherited;
};

/* Whatever the result, the corpus must be closed. */
enum status corpus_open(struct corpus *corpus, const char *folder, struct error *error);

/* Also takes a zeroed corpus. */
void corpus_close(struct corpus *corpus);

/* The shard that holds the corpus's token number `position`. */
size_t corpus_shard_around(const struct corpus *corpus, uint64_t position);

/* Whether the folder has a manifest of ours, of any version. */
bool corpus_exists(const char *folder);

/* Gives a vocabulary the normalizer and the added tokens that the folder's manifest records. */
enum status corpus_read_settings(const char *folder, struct vocabulary *vocabulary,
                                 struct error *error);

/* Saves the vocabulary and the manifest. `traits` are the text's. */
enum status corpus_save(const char *folder, const struct vocabulary *vocabulary, unsigned traits,
                        const struct shard_header *shards, size_t shard_count, struct error *error);
