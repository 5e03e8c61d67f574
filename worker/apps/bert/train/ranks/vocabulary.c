#include "worker/apps/bert/train/ranks/vocabulary.h"

#include <stdlib.h>

#include "worker/apps/bert/data/tokenizer/added_json.h"

#define NAME "rank 0's vocabulary"

/* The pieces' lines and the added tokens' JSON follow it. */
struct vocabulary_header {
    uint64_t piece_bytes, added_bytes;
    struct normalizer normalizer;
};

static enum status send_vocabulary(struct job *job, struct vocabulary *vocabulary,
                                   struct error *error)
{
    json_t *list = added_to_json(&vocabulary->added);
    char *added = json_dumps(list, JSON_COMPACT);
    json_decref(list);
    if (!added)
        return FAIL_MEMORY(error, NAME);
    struct vocabulary_header header = {vocabulary->text_length, strlen(added),
                                       vocabulary->normalizer};
    enum status status = job_broadcast(job, &header, sizeof header, error);
    if (!status && header.piece_bytes > 0)
        status = job_broadcast(job, vocabulary->text, header.piece_bytes, error);
    if (!status && header.piece_bytes > 0)
        status = job_broadcast(job, added, header.added_bytes, error);
    free(added);
    return status;
}

static enum status receive_parts(struct job *job, const struct vocabulary_header *header,
                                 char *text, struct vocabulary *vocabulary, struct error *error)
{
    char *added = text + header->piece_bytes;
    TRY(job_broadcast(job, text, header->piece_bytes, error));
    TRY(job_broadcast(job, added, header->added_bytes, error));
    for (const char *line = text, *end; (end = memchr(line, '\n', added - line)); line = end + 1)
        TRY(vocabulary_add(vocabulary, line, (size_t)(end - line), error));
    TRY(vocabulary_finish(vocabulary, NAME, error));
    vocabulary->normalizer = header->normalizer;
    json_t *list = json_loadb(added, header->added_bytes, 0, NULL);
    enum status status = added_from_json(vocabulary, list, error);
    json_decref(list);
    return status;
}

enum status vocabulary_broadcast(struct job *job, struct vocabulary *vocabulary,
                                 struct error *error)
{
    if (job->rank == 0)
        return send_vocabulary(job, vocabulary, error);
    struct vocabulary_header header;
    TRY(job_broadcast(job, &header, sizeof header, error));
    if (header.piece_bytes == 0)
        return STATUS_OK;
    char *text = malloc(header.piece_bytes + header.added_bytes);
    if (!text)
        return FAIL_MEMORY(error, NAME);
    struct vocabulary received = {0};
    enum status status = receive_parts(job, &header, text, &received, error);
    vocabulary_free(status ? &received : vocabulary);
    if (!status)
        *vocabulary = received;
    free(text);
    return status;
}
