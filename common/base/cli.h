/* Command lines: one table of options gives a command its parsing, its checks and its --help.
 * For programs only, since it exits. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"

enum {
    CLI_MAX_OPTIONS = 64
};

/* Each kind stores into `target` as the type beside it. A target holds its default beforehand. */
enum cli_kind {
    CLI_FLAG,    /* bool; takes a value only as --name=false or --name=true */
    CLI_INTEGER, /* int64_t, from `min` to `max` */
    CLI_NUMBER,  /* double, from `min` to `max` */
    CLI_SIZE,    /* uint64_t, as parse_size() reads it */
    CLI_CHOICE,  /* int, an index into `choices` */
    CLI_TEXT,    /* const char * */
    CLI_LIST,    /* struct cli_list: every word up to the next option */
};

struct cli_list {
    char **items; /* points into argv */
    int count;
};

struct cli_option {
    const char *name; /* without the dashes */
    enum cli_kind kind;
    void *target;
    const char *placeholder; /* the value's name in the help, such as "N" */
    const char *help;
    bool required;
    double min, max;
    const char *const *choices; /* ends with NULL */
    int group; /* if not 0, a flag overrides what a file says of every option in its group */
};

struct cli_command {
    const char *name;                 /* such as "gradsum-bert train" */
    const char *usage;                /* what follows the name */
    const char *summary;              /* printed as written */
    const char *example;              /* printed as written, indented */
    const struct cli_option *options; /* ends with an entry that has no name; may be NULL */
    bool takes_words;                 /* words may follow the options, or "--" */
};

/* Parses argv[1..] and returns the index of the first word after the options. Exits with 0 after
 * --help or --version, and with 2 after a mistake. */
int cli_parse(const struct cli_command *command, int argc, char **argv);

/* The two halves of cli_parse(), for a command that also takes options from a file. Bit i of
 * `given` stands for option i. */
int cli_read(const struct cli_command *command, int argc, char **argv, uint64_t *given);
void cli_require(const struct cli_command *command, uint64_t given);

/* Stores a value that is not a list. A text is not copied. The message begins with "takes". */
enum status cli_store(const struct cli_option *option, const char *text, struct error *error);

/* Reports a mistake that the table cannot express, and exits with 2. */
PRINTF_LIKE(2)
_Noreturn void cli_refuse(const struct cli_command *command, const char *format, ...);
