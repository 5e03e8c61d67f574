/* The output folder of `prepare`. The new corpus is built in a hidden folder inside it, and
 * replaces an earlier one only when it is whole. Files that are not a corpus's are never touched.
 */
#pragma once

#include "common/base/files.h"
#include "worker/apps/bert/text/vocabulary.h"

struct staging {
    const char *output;
    char folder[PATH_MAX]; /* where the new corpus is to be written; empty until it is ours */
    bool made_output;
    bool keeps_vocabulary;
    int lock;
};

/* `vocabulary` is the path of the vocabulary given, or NULL. Whatever the result, the staging must
 * be closed. */
enum status staging_open(struct staging *staging, const char *output, const char *vocabulary,
                         struct error *error);

/* Fails if the output folder holds a model's tokenizer, and it is another one. */
enum status staging_check_vocabulary(const struct staging *staging,
                                     const struct vocabulary *vocabulary, struct error *error);

enum status staging_commit(struct staging *staging, size_t shard_count, struct error *error);

/* Removes whatever was not committed. */
void staging_close(struct staging *staging);
