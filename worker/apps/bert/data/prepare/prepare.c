#include "worker/apps/bert/data/prepare/prepare.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/data/prepare/counting.h"
#include "worker/apps/bert/data/prepare/encoding.h"
#include "worker/apps/bert/data/prepare/output/staging.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"
#include "worker/apps/bert/text/learn/learn.h"

struct preparation {
    const struct prepare_options *options;
    struct inputs inputs;
    struct vocabulary vocabulary;
    struct staging staging;
    struct writer writer;
};

static enum status learn_from_inputs(struct preparation *p, struct error *error)
{
    TRY(inputs_copy_pipes(&p->inputs, p->options, p->staging.folder, error));
    struct tally words = {0};
    bool cased;
    enum status status = count_words(&words, &cased, &p->inputs, p->options, error);
    if (!status)
        status = learn_vocabulary(&p->vocabulary, &words, p->options->vocabulary_size, error);
    p->vocabulary.normalizer = normalizer_usual(cased);
    tally_free(&words);
    return status;
}

static enum status get_vocabulary(struct preparation *p, struct error *error)
{
    const struct prepare_options *options = p->options;
    if (!options->vocabulary)
        return learn_from_inputs(p, error);
    return tokenizer_choose(&p->vocabulary, options->vocabulary,
                            case_asked(options->cased, options->uncased), error);
}

static enum status write_shards(struct preparation *p, struct encoding *encoding,
                                struct error *error)
{
    writer_init(&p->writer, p->staging.folder, &p->vocabulary, WRITER_SHARD_TOKENS);
    TRY(encode_text(encoding, &p->inputs, p->options, error));
    if (encoding->statistics.tokens == 0)
        return FAIL(error, STATUS_ARGUMENT, "%s is empty: there is no text to prepare",
                    p->inputs.count > 1 ? "every input" : encoding->statistics.first_empty_file);
    return writer_finish(&p->writer, error);
}

static void print_summary(const struct preparation *p, const struct statistics *statistics)
{
    const struct prepare_options *options = p->options;
    statistics_print(statistics);
    printf("vocabulary  %" PRIu32 " tokens, %s\n", p->vocabulary.size,
           p->vocabulary.normalizer.cased ? "cased" : "uncased");
    printf("shards      %zu, in %s\n", p->writer.finished_count, options->output);
    fflush(stdout);
    statistics_warn(statistics, !options->vocabulary);
    if (p->vocabulary.size < options->vocabulary_size)
        log_warning("warning: the text yields only %" PRIu32 " of the %" PRIu32 " tokens asked for",
                    p->vocabulary.size, options->vocabulary_size);
}

static enum status build(struct preparation *p, struct error *error)
{
    const struct prepare_options *options = p->options;
    const char *folder = p->staging.folder;
    struct encoding encoding = {.vocabulary = &p->vocabulary, .writer = &p->writer};
    TRY(get_vocabulary(p, error));
    TRY(staging_check_vocabulary(&p->staging, &p->vocabulary, error));
    TRY(write_shards(p, &encoding, error));
    TRY(corpus_save(folder, &p->vocabulary, encoding.traits, p->writer.finished,
                    p->writer.finished_count, error));
    /* Ctrl-C also ends the program that feeds a pipe, which then looks like the end of the text. */
    TRY(prepare_check_stop(options, error));
    TRY(staging_commit(&p->staging, p->writer.finished_count, error));
    print_summary(p, &encoding.statistics);
    return STATUS_OK;
}

static enum status stage_and_build(struct preparation *p, struct error *error)
{
    enum status status =
        staging_open(&p->staging, p->options->output, p->options->vocabulary, error);
    if (!status)
        status = build(p, error);
    writer_free(&p->writer);
    staging_close(&p->staging);
    vocabulary_free(&p->vocabulary);
    return status;
}

enum status prepare_corpus(const struct prepare_options *options, struct error *error)
{
    struct preparation p = {.options = options};
    enum status status = inputs_list(&p.inputs, options, error);
    if (!status)
        status = stage_and_build(&p, error);
    inputs_free(&p.inputs);
    return status;
}
