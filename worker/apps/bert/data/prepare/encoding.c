#include "worker/apps/bert/data/prepare/encoding.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/data/prepare/input/pass.h"
#include "worker/apps/bert/data/prepare/sentences.h"
#include "worker/apps/bert/text/array.h"

/* What a chunk holds of one document. */
struct part {
    uint32_t tokens_end, sentences;
};

/* A chunk's tokens. Its first part may go on with a document, and its last is left open. */
struct encoded {
    uint32_t *tokens;
    struct part *ended, open;
    size_t token_capacity, ended_count, ended_capacity;
    struct text_counts counts;
};

static void free_encoded(void *result)
{
    struct encoded *encoded = result;
    free(encoded->tokens);
    free(encoded->ended);
}

static enum status encode_word(const struct vocabulary *vocabulary, const struct word *word,
                               bool starts_sentence, struct encoded *encoded, struct error *error)
{
    size_t end = encoded->open.tokens_end;
    if (!ARRAY_RESERVE(encoded->tokens, encoded->token_capacity, end + WORD_MAX_CHARACTERS))
        return FAIL_MEMORY(error, "a line's tokens");
    uint32_t *ids = encoded->tokens + end;
    size_t count = vocabulary_encode(vocabulary, word, ids);
    encoded->counts.words++;
    encoded->counts.altered_words += word->altered;
    encoded->counts.unknown_words += ids[0] == vocabulary->special[SPECIAL_UNK];
    encoded->open.tokens_end += (uint32_t)count;
    encoded->open.sentences += starts_sentence;
    for (size_t i = 0; i < count; i++)
        ids[i] = token_make(ids[i], starts_sentence && i == 0);
    return STATUS_OK;
}

static enum status end_part(struct encoded *encoded, struct error *error)
{
    if (!ARRAY_RESERVE(encoded->ended, encoded->ended_capacity, encoded->ended_count + 1))
        return FAIL_MEMORY(error, "documents");
    encoded->ended[encoded->ended_count++] = encoded->open;
    encoded->open.sentences = 0;
    return STATUS_OK;
}

/* A record is one document, whatever blank lines it holds. */
static enum status encode_line(void *user, const struct line *line, struct error *error)
{
    struct workspace *workspace = user;
    const struct vocabulary *vocabulary = ((const struct encoding *)workspace->owner)->vocabulary;
    struct encoded *encoded = workspace->result;
    struct sentence_finder finder = {0};
    struct word word;
    if (!splitter_start(&workspace->splitter, line))
        return FAIL_MEMORY(error, "a line");
    while (splitter_next(&workspace->splitter, &word))
        TRY(encode_word(vocabulary, &word, sentence_starts(&finder, &word), encoded, error));
    if (finder.state == SENTENCE_NOT_BEGUN)
        return workspace->chunk.field && line->length > 0 ? STATUS_OK : end_part(encoded, error);
    encoded->counts.lines++;
    encoded->counts.json_lines += starts_with(line->text, "{\"");
    return STATUS_OK;
}

static enum status encode_chunk(struct workspace *workspace, struct error *error)
{
    struct encoded *encoded = workspace->result;
    const struct vocabulary *vocabulary = ((const struct encoding *)workspace->owner)->vocabulary;
    TRY(splitter_follow(&workspace->splitter, vocabulary->normalizer, &vocabulary->added, error));
    encoded->ended_count = 0;
    encoded->open = (struct part){0};
    encoded->counts = (struct text_counts){0};
    TRY(chunk_visit(&workspace->chunk, encode_line, workspace, error));
    return workspace->chunk.ends_input ? end_part(encoded, error) : STATUS_OK;
}

static enum status write_part(struct encoding *encoding, const struct encoded *encoded,
                              uint32_t start, struct part part, struct error *error)
{
    if (part.tokens_end == start)
        return STATUS_OK;
    encoding->document_sentences += part.sentences;
    encoding->statistics.tokens += part.tokens_end - start;
    return writer_add(encoding->writer, encoded->tokens + start, part.tokens_end - start, error);
}

static enum status end_document(struct encoding *encoding, struct error *error)
{
    struct statistics *statistics = &encoding->statistics;
    statistics->documents += encoding->document_sentences > 0;
    statistics->one_sentence_documents += encoding->document_sentences == 1;
    statistics->sentences += encoding->document_sentences;
    encoding->document_sentences = 0;
    return writer_end_document(encoding->writer, error);
}

static void end_input(struct encoding *encoding, const struct chunk *last)
{
    struct statistics *statistics = &encoding->statistics;
    statistics->files++;
    statistics->json_files += last->field != NULL;
    if (statistics->tokens == encoding->tokens_before_input && statistics->empty_files++ == 0)
        statistics->first_empty_file = last->name;
    encoding->tokens_before_input = statistics->tokens;
}

static enum status write_chunk(struct workspace *workspace, struct error *error)
{
    struct encoding *encoding = workspace->owner;
    const struct encoded *encoded = workspace->result;
    uint32_t start = 0;
    for (size_t i = 0; i < encoded->ended_count; i++) {
        TRY(write_part(encoding, encoded, start, encoded->ended[i], error));
        TRY(end_document(encoding, error));
        start = encoded->ended[i].tokens_end;
    }
    TRY(write_part(encoding, encoded, start, encoded->open, error));
    encoding->traits |= workspace->splitter.scanner.traits;
    statistics_add(&encoding->statistics, &encoded->counts);
    if (workspace->chunk.ends_input)
        end_input(encoding, &workspace->chunk);
    return STATUS_OK;
}

enum status encode_text(struct encoding *encoding, const struct inputs *inputs,
                        const struct prepare_options *options, struct error *error)
{
    const struct task task = {
        .activity = "tokenising",
        .owner = encoding,
        .result_size = sizeof(struct encoded),
        .work = encode_chunk,
        .commit = write_chunk,
        .free_result = free_encoded,
    };
    return pass_run(&task, inputs, options, error);
}
