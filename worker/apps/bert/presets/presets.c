#include "worker/apps/bert/presets/presets.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "worker/apps/bert/presets/nearest.h"
#include "worker/apps/bert/text/read/lines.h"

extern const char bert_yaml[];

void preset_choice_options(struct preset_choice *choice,
                           struct cli_option options[PRESET_OPTION_COUNT])
{
    options[0] = (struct cli_option){"config-file", CLI_TEXT, &choice->file, "FILE",
                                     .help = "Presets of options, in YAML (the built-in ones)"};
    options[1] = (struct cli_option){"config", CLI_TEXT, &choice->name, "NAME",
                                     .help = "The preset to take from them"};
}

#define NO_BREAK_SPACE "\xc2\xa0"

/* To YAML it is a letter, so an option indented with it would silently leave its preset. */
static bool has_false_space(const char *content)
{
    const char *found = memmem(content, strcspn(content, "#\"'\n"), NO_BREAK_SPACE, 2);
    return found && (found == content || found[-1] == ':');
}

static enum status tidy_lines(const char *file, char *text, size_t length, struct error *error)
{
    int number = 1;
    for (char *line = text; line < text + length;
         line = (char *)rawmemchr(line, '\n') + 1, number++) {
        size_t blanks = strspn(line, " \t");
        if (has_false_space(line + blanks))
            return FAIL_AT(file, number, error, "a no-break space; replace it with a plain one");
        /* libyaml takes a tab on an otherwise empty line for indentation, and refuses it. */
        if (line[blanks] == '\n')
            memset(line, ' ', blanks);
    }
    return STATUS_OK;
}

static enum status parse(json_t *root, const char *file, struct error *error)
{
    if (!file)
        return node_load(root, "the built-in bert.yaml", bert_yaml, strlen(bert_yaml), error);
    char *text = NULL;
    size_t length;
    enum status status = lines_read_all(file, YAML_MAX_BYTES, &text, &length, error);
    if (!status)
        status = tidy_lines(file, text, length, error);
    if (!status)
        status = node_load(root, file, text, length, error);
    free(text);
    return status;
}

enum status presets_read(const char *file, json_t **root, struct error *error)
{
    *root = json_object();
    TRY(parse(*root, file, error));
    if (json_object_size(NODE_MEMBERS(*root)) == 0)
        return FAIL_AT(
            file, 1, error,
            "no presets; each is a 'NAME:', with 'train:' and its options indented below");
    return STATUS_OK;
}

enum status presets_find(const json_t *root, const char *name, const json_t **preset,
                         struct error *error)
{
    *preset = NODE_MEMBER(root, name);
    if (*preset && !NODE_MEMBERS(*preset))
        return NODE_FAIL(*preset, error,
                         "'%s' is not a preset, which has 'train:' and its options indented below",
                         name);
    if (*preset)
        return STATUS_OK;
    if (strpbrk(name, "./") && access(name, F_OK) == 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "--config takes a preset's name, but %s is a file; give presets to "
                    "--config-file, and a model's config.json to --model-config",
                    name);
    struct nearest nearest = {.typed = name};
    const char *known;
    json_t *member;
    json_object_foreach (NODE_MEMBERS(root), known, member)
        nearest_offer(&nearest, known);
    return FAIL(error, STATUS_ARGUMENT, "%s has no preset '%s'; the nearest is --config %.80s",
                NODE_FILE(root), name, nearest.best);
}
