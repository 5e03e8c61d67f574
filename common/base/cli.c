#include "common/base/cli.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/parse.h"
#include "common/base/printable.h"

void cli_refuse(const struct cli_command *command, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    make_lines_printable(text);
    fprintf(stderr, "%s: %s\nTry '%s --help'.\n", command->name, text, command->name);
    exit(2);
}

static void describe_value(const struct cli_option *option, char *text, size_t size)
{
    snprintf(text, size, "%s", option->placeholder ? option->placeholder : "");
    if (option->kind != CLI_CHOICE)
        return;
    size_t used = 0;
    for (int i = 0; option->choices[i] && used < size; i++)
        used +=
            (size_t)snprintf(text + used, size - used, "%s%s", i ? "|" : "", option->choices[i]);
}

static void print_option(const char *name, const char *value, const char *help)
{
    enum {
        HELP_COLUMN = 28
    };
    int width = printf("  --%s %s", name, value);
    if (width >= HELP_COLUMN) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - width, "", help);
}

static void print_help(const struct cli_command *command)
{
    printf("Usage: %s %s\n\n%s\n\nOptions:\n", command->name, command->usage, command->summary);
    for (const struct cli_option *option = command->options; option && option->name; option++) {
        char value[128];
        describe_value(option, value, sizeof value);
        print_option(option->name, value, option->help);
    }
    print_option("help", "", "Show this help");
    print_option("version", "", "Show the version");
    printf("\nExample:\n  %s\n", command->example);
}

enum status cli_store(const struct cli_option *option, const char *text, struct error *error)
{
    int64_t *integer = option->target;
    double *number = option->target;
    char choices[128];

    switch (option->kind) {
    case CLI_FLAG:
        if (!parse_flag(text, option->target))
            return FAIL(error, STATUS_ARGUMENT, "takes true or false, not '%s'", text);
        break;
    case CLI_INTEGER:
        if (!parse_integer(text, integer) || (double)*integer < option->min ||
            (double)*integer > option->max)
            return FAIL(error, STATUS_ARGUMENT, "takes a whole number from %.0f to %.0f, not '%s'",
                        option->min, option->max, text);
        break;
    case CLI_NUMBER:
        if (!parse_number(text, number) || *number < option->min || *number > option->max)
            return FAIL(error, STATUS_ARGUMENT, "takes a number from %g to %g, not '%s'",
                        option->min, option->max, text);
        break;
    case CLI_SIZE:
        if (!parse_size(text, option->target))
            return FAIL(error, STATUS_ARGUMENT, "takes a size such as 4096, 16K or 64M, not '%s'",
                        text);
        break;
    case CLI_CHOICE:
        describe_value(option, choices, sizeof choices);
        if (!parse_choice(text, option->choices, option->target))
            return FAIL(error, STATUS_ARGUMENT, "takes %s, not '%s'", choices, text);
        break;
    case CLI_TEXT:
        *(const char **)option->target = text;
        break;
    case CLI_LIST:
        return FAIL(error, STATUS_ARGUMENT, "takes a list, which only the command line can give");
    }
    return STATUS_OK;
}

static void store_value(const struct cli_command *command, const struct cli_option *option,
                        const char *text)
{
    struct error error;
    if (cli_store(option, text, &error) != STATUS_OK)
        cli_refuse(command, "--%s %s", option->name, error.message);
}

static bool is_option(const char *word)
{
    return starts_with(word, "--");
}

static const struct cli_option *find_option(const struct cli_command *command, const char *word)
{
    size_t length = strcspn(word, "=");
    for (const struct cli_option *option = command->options; option && option->name; option++) {
        if (is_option(word) && strlen(option->name) == length - 2 &&
            strncmp(option->name, word + 2, length - 2) == 0)
            return option;
    }
    cli_refuse(command, "unknown option '%.*s'", (int)length, word);
}

/* Reads the option at argv[at] with its values, and returns the index of the next word. */
static int take_option(const struct cli_command *command, const struct cli_option *option, int argc,
                       char **argv, int at)
{
    char *equals = strchr(argv[at], '=');
    if (option->kind == CLI_FLAG) {
        store_value(command, option, equals ? equals + 1 : "true");
        return at + 1;
    }
    if (equals)
        argv[at] = equals + 1;
    else if (++at == argc || is_option(argv[at]))
        cli_refuse(command, "--%s needs a value", option->name);

    if (option->kind != CLI_LIST) {
        store_value(command, option, argv[at]);
        return at + 1;
    }
    struct cli_list *list = option->target;
    if (list->count > 0)
        cli_refuse(command, "give --%s once, followed by all its values", option->name);
    *list = (struct cli_list){.items = &argv[at], .count = 1};
    while (at + list->count < argc && !is_option(argv[at + list->count]))
        list->count++;
    return at + list->count;
}

static void answer_and_exit_if_asked(const struct cli_command *command, const char *word)
{
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
        print_help(command);
        exit(0);
    }
    if (strcmp(word, "--version") == 0) {
        puts("gradsum " GRADSUM_VERSION_STRING);
        exit(0);
    }
}

int cli_read(const struct cli_command *command, int argc, char **argv, uint64_t *given)
{
    *given = 0;
    int at = 1;
    while (at < argc && argv[at][0] == '-') {
        if (strcmp(argv[at], "--") == 0) {
            at++;
            break;
        }
        answer_and_exit_if_asked(command, argv[at]);
        const struct cli_option *option = find_option(command, argv[at]);
        assert(option - command->options < CLI_MAX_OPTIONS);
        *given |= (uint64_t)1 << (option - command->options);
        at = take_option(command, option, argc, argv, at);
    }
    if (at < argc && !command->takes_words)
        cli_refuse(command, "unexpected argument '%s'", argv[at]);
    return at;
}

void cli_require(const struct cli_command *command, uint64_t given)
{
    for (int i = 0; command->options && command->options[i].name; i++) {
        if (command->options[i].required && !(given >> i & 1))
            cli_refuse(command, "--%s is required", command->options[i].name);
    }
}

int cli_parse(const struct cli_command *command, int argc, char **argv)
{
    uint64_t given;
    int at = cli_read(command, argc, argv, &given);
    cli_require(command, given);
    return at;
}
