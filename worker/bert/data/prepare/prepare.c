#include "worker/bert/data/prepare/prepare.h"

#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/bert/data/corpus.h"
#include "worker/bert/data/prepare/sentences.h"
#include "worker/bert/data/prepare/staging.h"
#include "worker/bert/data/prepare/statistics.h"
#include "worker/bert/data/prepare/writer.h"
#include "worker/bert/text/learn/learn.h"

#define PROGRESS_SECONDS 5.0

struct preparation {
    const struct prepare_options *options;
    struct splitter splitter;
    struct vocabulary vocabulary;
    struct tally words; /* while a vocabulary is learnt */
    struct staging staging;
    struct writer writer;
    struct statistics statistics;
    uint64_t document_sentences;

    const char *activity, *input;
    uint64_t shown_offset;
    double shown_time;
};

static enum status check_input(const char *path, bool read_twice, struct error *error)
{
    struct stat facts = {0};
    if (strcmp(path, "-") != 0 && (stat(path, &facts) != 0 || access(path, R_OK) != 0))
        return FAIL_ERRNO(error, "cannot open %s", path);
    if (S_ISDIR(facts.st_mode))
        return FAIL(error, STATUS_ARGUMENT, "%s is a folder; name its files, as in %s/*.txt", path,
                    path);
    if (read_twice && !S_ISREG(facts.st_mode))
        return FAIL(error, STATUS_ARGUMENT,
                    "--vocab-size reads the text twice, and '%s' can be read only once; save it "
                    "to a file, or give --vocab",
                    path);
    return STATUS_OK;
}

static enum status keep_going(struct preparation *p, const struct line *line, struct error *error)
{
    if (*p->options->stop)
        return FAIL(error, STATUS_ABORTED, "interrupted");
    if (line->offset == p->shown_offset)
        return STATUS_OK;
    p->shown_offset = line->offset;
    if (clock_now() > p->shown_time + PROGRESS_SECONDS) {
        p->shown_time = clock_now();
        fprintf(stderr, "%s %s: %" PRIu64 " MiB\n", p->activity, p->input, line->offset / MIB);
    }
    return STATUS_OK;
}

static enum status count_line(void *user, const struct line *line, struct error *error)
{
    struct preparation *p = user;
    TRY(keep_going(p, line, error));
    return learn_count_words(&p->words, &p->splitter, line, error);
}

static enum status learn_from_inputs(struct preparation *p, struct error *error)
{
    p->activity = "counting the words of";
    for (int i = 0; i < p->options->input_count; i++) {
        p->input = p->options->inputs[i];
        TRY(lines_read(p->input, count_line, p, error));
    }
    return learn_vocabulary(&p->vocabulary, &p->words, p->options->vocabulary_size, error);
}

static enum status get_vocabulary(struct preparation *p, struct error *error)
{
    const char *path = p->options->vocabulary;
    if (!path)
        return learn_from_inputs(p, error);
    TRY(vocabulary_read(&p->vocabulary, path, error));
    vocabulary_warn(&p->vocabulary, path, p->options->cased);
    return STATUS_OK;
}

static enum status end_document(struct preparation *p, struct error *error)
{
    p->statistics.documents += p->document_sentences > 0;
    p->statistics.one_sentence_documents += p->document_sentences == 1;
    p->statistics.sentences += p->document_sentences;
    p->document_sentences = 0;
    return writer_end_document(&p->writer, error);
}

static enum status encode_word(struct preparation *p, const struct word *word, bool starts_sentence,
                               struct error *error)
{
    uint32_t ids[WORD_MAX_CHARACTERS];
    size_t count = vocabulary_encode(&p->vocabulary, word, ids);
    p->document_sentences += starts_sentence;
    p->statistics.words++;
    p->statistics.altered_words += word->altered;
    p->statistics.unknown_words += ids[0] == p->vocabulary.special[SPECIAL_UNK];
    p->statistics.tokens += count;
    return writer_add(&p->writer, ids, count, starts_sentence, error);
}

static enum status encode_line(void *user, const struct line *line, struct error *error)
{
    struct preparation *p = user;
    TRY(keep_going(p, line, error));
    struct sentence_finder finder = {0};
    struct word word;
    splitter_start(&p->splitter, line);
    while (splitter_next(&p->splitter, &word))
        TRY(encode_word(p, &word, sentence_starts(&finder, &word), error));
    if (finder.state == SENTENCE_NOT_BEGUN)
        return end_document(p, error);
    p->statistics.lines++;
    p->statistics.json_lines += strncmp(line->text, "{\"", 2) == 0;
    return STATUS_OK;
}

static enum status encode_inputs(struct preparation *p, struct error *error)
{
    p->activity = "tokenising";
    for (int i = 0; i < p->options->input_count; i++) {
        uint64_t tokens_before = p->statistics.tokens;
        p->input = p->options->inputs[i];
        TRY(lines_read(p->input, encode_line, p, error));
        TRY(end_document(p, error));
        if (p->statistics.tokens == tokens_before && p->options->input_count > 1)
            log_warning("warning: %s is empty", p->input);
    }
    if (p->statistics.tokens == 0)
        return FAIL(error, STATUS_ARGUMENT, "%s is empty: there is no text to prepare",
                    p->options->input_count > 1 ? "every input" : p->input);
    return writer_finish(&p->writer, error);
}

static void print_summary(const struct preparation *p)
{
    const struct prepare_options *options = p->options;
    statistics_print(&p->statistics);
    printf("vocabulary  %" PRIu32 " tokens, %s\n", p->vocabulary.size,
           options->cased ? "cased" : "uncased");
    printf("shards      %zu, in %s\n", p->writer.finished_count, options->output);
    fflush(stdout);
    statistics_warn(&p->statistics, options->cased, !options->vocabulary);
    if (p->vocabulary.size < options->vocabulary_size)
        log_warning("warning: the text yields only %" PRIu32 " of the %" PRIu32 " tokens asked for",
                    p->vocabulary.size, options->vocabulary_size);
}

static enum status build(struct preparation *p, struct error *error)
{
    const struct prepare_options *options = p->options;
    const char *folder = p->staging.folder;
    TRY(splitter_init(&p->splitter, options->cased, error));
    TRY(get_vocabulary(p, error));
    writer_init(&p->writer, folder, &p->vocabulary, options->cased, WRITER_SHARD_TOKENS);
    TRY(encode_inputs(p, error));
    TRY(file_save(folder, CORPUS_VOCABULARY, p->vocabulary.text, p->vocabulary.text_length, error));
    TRY(corpus_save_manifest(folder, &p->vocabulary, options->cased, p->writer.finished,
                             p->writer.finished_count, error));
    /* Ctrl-C also ends the program that feeds a pipe, which then looks like the end of the text. */
    if (*options->stop)
        return FAIL(error, STATUS_ABORTED, "interrupted");
    TRY(staging_commit(&p->staging, p->writer.finished_count, error));
    print_summary(p);
    return STATUS_OK;
}

enum status prepare_corpus(const struct prepare_options *options, struct error *error)
{
    for (int i = 0; i < options->input_count; i++)
        TRY(check_input(options->inputs[i], !options->vocabulary, error));

    struct preparation p = {.options = options, .shown_time = clock_now()};
    enum status status = staging_open(&p.staging, options->output, options->vocabulary, error);
    if (!status)
        status = build(&p, error);
    writer_free(&p.writer);
    staging_close(&p.staging);
    tally_free(&p.words);
    vocabulary_free(&p.vocabulary);
    splitter_free(&p.splitter);
    return status;
}
