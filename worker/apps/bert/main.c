/* gradsum-bert: prepares text and pretrains BERT on it. */
#include <signal.h>
#include <string.h>

#include "common/base/cli.h"
#include "common/base/log.h"
#include "worker/apps/bert/commands.h"

static const struct {
    const char *name;
    enum status (*run)(int argc, char **argv, struct error *error);
} commands[] = {
    {"prepare", prepare_command},
    {"presets", presets_command},
    {"tokenize", tokenize_command},
    {"train", train_command},
};

static const struct cli_command program = {
    .name = "gradsum-bert",
    .usage = "COMMAND [OPTION...]",
    .summary = "Pretrains BERT, in one process or across a gradsum job.\n\n"
               "Commands, each with a --help of its own:\n"
               "  prepare                   Turn text into a corpus of token shards\n"
               "  presets                   Show presets of options for train\n"
               "  tokenize                  Turn lines of text into lines of token ids\n"
               "  train                     Pretrain on a corpus",
    .example = "gradsum-bert prepare --input text.txt --output corpus --vocab-size 8192\n"
               "  gradsum-bert train --data corpus --output model --model tiny --steps 1000",
    .takes_words = true,
};

int main(int argc, char **argv)
{
    int at = cli_parse(&program, argc, argv);
    if (at == argc)
        cli_refuse(&program, "name a command: prepare, presets, tokenize or train");

    /* A limit on file size then fails a write as a full disk does, and the file is cleaned up. */
    signal(SIGXFSZ, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(argv[at], commands[i].name) != 0)
            continue;
        struct error error;
        if (commands[i].run(argc - at, argv + at, &error) == STATUS_OK)
            return 0;
        log_error("%s", error.message);
        return 1;
    }
    cli_refuse(&program, "'%s' is not a command; they are prepare, presets, tokenize and train",
               argv[at]);
}
