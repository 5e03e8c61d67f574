/* The command line of `gradsum-bert prepare`. */
#include "common/base/cli.h"
#include "common/base/resources.h"
#include "worker/apps/bert/commands.h"
#include "worker/apps/bert/data/prepare/prepare.h"
#include "worker/apps/bert/text/learn/learn.h"

enum {
    USUAL_VOCABULARY_SIZE = 30000
};

static volatile sig_atomic_t stop_asked;

static void ask_to_stop(int signal_number)
{
    stop_asked = signal_number;
}

/* The first signal lets the work clean up, even in the middle of a read; a second ends it. A signal
 * that is ignored, as under nohup, stays so. */
static void catch_signal(int signal_number)
{
    struct sigaction action = {.sa_handler = ask_to_stop, .sa_flags = SA_RESETHAND}, before;
    if (sigaction(signal_number, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(signal_number, &action, NULL);
}

enum status prepare_command(int argc, char **argv, struct error *error)
{
    struct prepare_options options = {.stop = &stop_asked};
    struct cli_list inputs = {0};
    int64_t size = 0, threads = usable_cores();
    const struct cli_option table[] = {
        {"input", CLI_LIST, &inputs, "PATH...", "Files and folders of text; - is stdin",
         .required = true},
        {"output", CLI_TEXT, &options.output, "DIR", "Where the corpus goes", .required = true},
        {"vocab", CLI_TEXT, &options.vocabulary, "PATH",
         .help = "Use this vocab.txt, tokenizer.json or model"},
        {"vocab-size", CLI_INTEGER, &size, "N", "Otherwise learn one of N tokens (30000)",
         .min = LEARN_MIN_SIZE, .max = VOCABULARY_MAX_SIZE},
        {"cased", CLI_FLAG, &options.cased, .help = "Keep capitals and accents"},
        {"uncased", CLI_FLAG, &options.uncased, .help = "Lower-case the text, and strip accents"},
        {"text-field", CLI_TEXT, &options.field, "NAME",
         .help = "The field or column that holds the text (text)"},
        {"json-field", CLI_TEXT, &options.field, "NAME", .help = "The same as --text-field"},
        {"plain-text", CLI_FLAG, &options.plain_text,
         .help = "Read every text file as prose, whatever it looks like"},
        {"threads", CLI_INTEGER, &threads, "N", "Threads that tokenise; the result is the same",
         .min = 1, .max = 65536},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum-bert prepare",
        .usage = "--input PATH... --output DIR [--vocab PATH | --vocab-size N] [OPTION...]",
        .summary = "Turns text into a corpus for 'gradsum-bert train'. A line holds a sentence or\n"
                   "a paragraph. A blank line, or the end of a file, ends a document. So does the\n"
                   "end of a record in JSON Lines, CSV, TSV, Parquet or Arrow, or of one of\n"
                   "WikiExtractor's articles. Text may be packed with gzip, zstd, xz or bzip2.",
        .example = "gradsum-bert prepare --input books/ --output corpus --vocab-size 30000",
        .options = table,
    };
    cli_parse(&command, argc, argv);
    if (options.vocabulary && size)
        cli_refuse(&command, "give either --vocab or --vocab-size");
    if (options.cased && options.uncased)
        cli_refuse(&command, "give --cased or --uncased, not both");
    if (!options.vocabulary && !size)
        size = USUAL_VOCABULARY_SIZE;
    if (options.field && options.plain_text)
        cli_refuse(&command, "give --text-field or --plain-text, not both");
    options.threads = (int)threads;
    options.inputs = inputs.items;
    options.input_count = inputs.count;
    options.vocabulary_size = (uint32_t)size;

    catch_signal(SIGINT);
    catch_signal(SIGTERM);
    catch_signal(SIGHUP);
    enum status status = prepare_corpus(&options, error);
    if (status && stop_asked)
        raise(stop_asked);
    return status;
}
