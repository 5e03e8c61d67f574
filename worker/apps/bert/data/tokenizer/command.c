/* `gradsum-bert tokenize`: lines of text on stdin to lines of ids on stdout. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/cli.h"
#include "worker/apps/bert/commands.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"
#include "worker/apps/bert/text/splitter.h"

/* An id's digits, and zeros after them. Copying these is several times as fast as printf(). */
struct numeral {
    char digits[8];
};

_Static_assert(VOCABULARY_MAX_SIZE <= 100000000, "an id has at most eight digits");

struct tokenizer {
    struct splitter splitter;
    struct vocabulary vocabulary;
    struct numeral *numerals;
    size_t used;
    char output[64 * 1024];
};

/* Without a branch, and without waiting for the numeral to be loaded. */
static inline size_t count_digits(uint32_t id)
{
    return 1 + (id >= 10) + (id >= 100) + (id >= 1000) + (id >= 10000) + (id >= 100000) +
           (id >= 1000000) + (id >= 10000000);
}

static enum status make_numerals(struct tokenizer *tokenizer, struct error *error)
{
    tokenizer->numerals = calloc(tokenizer->vocabulary.size, sizeof *tokenizer->numerals);
    if (!tokenizer->numerals)
        return FAIL_MEMORY(error, "the tokenizer");
    for (uint32_t id = 0; id < tokenizer->vocabulary.size; id++) {
        struct numeral *numeral = &tokenizer->numerals[id];
        *numeral = tokenizer->numerals[id / 10];
        numeral->digits[id < 10 ? 0 : count_digits(id / 10)] = (char)('0' + id % 10);
    }
    return STATUS_OK;
}

static enum status hand_over(struct tokenizer *tokenizer, struct error *error)
{
    size_t size = tokenizer->used;
    tokenizer->used = 0;
    if (fwrite(tokenizer->output, 1, size, stdout) != size)
        return FAIL_ERRNO(error, "cannot write to stdout");
    return STATUS_OK;
}

static enum status put_word(struct tokenizer *tokenizer, const struct word *word,
                            struct error *error)
{
    uint32_t ids[WORD_MAX_CHARACTERS];
    size_t count = vocabulary_encode(&tokenizer->vocabulary, word, ids);
    if (tokenizer->used + count * (sizeof(struct numeral) + 1) > sizeof tokenizer->output)
        TRY(hand_over(tokenizer, error));
    char *end = tokenizer->output + tokenizer->used;
    for (size_t i = 0; i < count; i++) {
        memcpy(end, &tokenizer->numerals[ids[i]], sizeof(struct numeral));
        end += count_digits(ids[i]);
        *end++ = ' ';
    }
    tokenizer->used = (size_t)(end - tokenizer->output);
    return STATUS_OK;
}

static enum status put_line(void *user, const struct line *line, struct error *error)
{
    struct tokenizer *tokenizer = user;
    struct word word;
    if (!splitter_start(&tokenizer->splitter, line))
        return FAIL_MEMORY(error, "a line");
    while (splitter_next(&tokenizer->splitter, &word))
        TRY(put_word(tokenizer, &word, error));
    /* The line's end takes the place of the last space, if there is one. */
    tokenizer->used += tokenizer->used == 0;
    tokenizer->output[tokenizer->used - 1] = '\n';
    return hand_over(tokenizer, error);
}

static enum status tokenize(struct tokenizer *tokenizer, const char *path, enum letter_case asked,
                            struct error *error)
{
    struct vocabulary *vocabulary = &tokenizer->vocabulary;
    TRY(tokenizer_choose(vocabulary, path, asked, error));
    TRY(splitter_follow(&tokenizer->splitter, vocabulary->normalizer, &vocabulary->added, error));
    TRY(make_numerals(tokenizer, error));
    TRY(lines_read("-", put_line, tokenizer, error));
    return fflush(stdout) == 0 ? STATUS_OK : FAIL_ERRNO(error, "cannot write to stdout");
}

enum status tokenize_command(int argc, char **argv, struct error *error)
{
    const char *path = "";
    bool cased = false, uncased = false;
    const struct cli_option table[] = {
        {"vocab", CLI_TEXT, &path, "PATH", "A vocab.txt, tokenizer.json, corpus or model",
         .required = true},
        {"cased", CLI_FLAG, &cased, .help = "Keep capitals and accents"},
        {"uncased", CLI_FLAG, &uncased, .help = "Lower-case the text"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum-bert tokenize",
        .usage = "--vocab PATH [--cased | --uncased]",
        .summary = "Turns each line of stdin into a line of token ids, and adds no special tokens.",
        .example = "echo 'Hello, world.' | gradsum-bert tokenize --vocab corpus",
        .options = table,
    };
    cli_parse(&command, argc, argv);
    if (cased && uncased)
        cli_refuse(&command, "give --cased or --uncased, not both");

    struct tokenizer tokenizer = {0};
    enum status status = tokenize(&tokenizer, path, case_asked(cased, uncased), error);
    free(tokenizer.numerals);
    splitter_free(&tokenizer.splitter);
    vocabulary_free(&tokenizer.vocabulary);
    return status;
}
