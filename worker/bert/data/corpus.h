/* A prepared corpus: a folder that holds a manifest, a vocabulary and shards. An open corpus does
 * not change, and any thread may read it. */
#pragma once

#include "worker/bert/data/shard.h"
#include "worker/bert/text/vocabulary.h"

#define CORPUS_MANIFEST "corpus.json"
#define CORPUS_VOCABULARY "vocab.txt"

struct corpus {
    const char *folder; /* the caller's */
    struct vocabulary vocabulary;
    bool cased;
    uint64_t vocabulary_digest;
    uint64_t digest; /* of the vocabulary and every token */

    struct shard *shards;
    uint64_t *shard_starts; /* the tokens before each shard */
    size_t shard_count;
    uint64_t token_count, document_count;
};

/* Whatever the result, the corpus must be closed. */
enum status corpus_open(struct corpus *corpus, const char *folder, struct error *error);

/* Also takes a zeroed corpus. */
void corpus_close(struct corpus *corpus);

/* The shard that holds the corpus's token number `position`. */
size_t corpus_shard_around(const struct corpus *corpus, uint64_t position);

/* Whether the folder has a manifest of ours, of any version. */
bool corpus_exists(const char *folder);

enum status corpus_save_manifest(const char *folder, const struct vocabulary *vocabulary,
                                 bool cased, const struct shard_header *shards, size_t shard_count,
                                 struct error *error);
