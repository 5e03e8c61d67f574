#include "worker/apps/bert/presets/presets.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "worker/apps/bert/presets/nearest.h"
#include "worker/apps/bert/text/read/whole.h"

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

static enum status tidy_lines(const struct tree *tree, char *text, size_t length,
                              struct error *error)
{
    int number = 1;
    for (char *line = text; line < text + length;
         line = (char *)rawmemchr(line, '\n') + 1, number++) {
        size_t blanks = strspn(line, " \t");
        if (has_false_space(line + blanks))
            return TREE_FAIL(tree, number, error, "a no-break space; replace it with a plain one");
        /* libyaml takes a tab on an otherwise empty line for indentation, and refuses it. */
        if (line[blanks] == '\n')
            memset(line, ' ', blanks);
    }
    return STATUS_OK;
}

static enum status parse(struct tree *tree, const char *file, struct error *error)
{
    if (!file)
        return tree_parse(tree, "the built-in bert.yaml", bert_yaml, strlen(bert_yaml), error);
    char *text = NULL;
    size_t length;
    enum status status = whole_text_read(file, TREE_MAX_BYTES, &text, &length, error);
    if (!status)
        status = tidy_lines(tree, text, length, error);
    if (!status)
        status = tree_parse(tree, file, text, length, error);
    free(text);
    return status;
}

enum status presets_read(struct tree *tree, const char *file, struct error *error)
{
    *tree = (struct tree){.name = file};
    TRY(parse(tree, file, error));
    const struct node *root = tree->nodes;
    if (!root || json_object_size(root->members) == 0)
        return TREE_FAIL(tree, root ? root->line : 1, error,
                         "no presets; each is a 'NAME:', with 'train:' and its options indented "
                         "below");
    return STATUS_OK;
}

enum status presets_find(const struct tree *tree, const char *name, const struct node **preset,
                         struct error *error)
{
    *preset = tree_get(tree, tree->nodes, name);
    if (*preset && !(*preset)->members)
        return TREE_FAIL(tree, (*preset)->line, error,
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
    json_object_foreach (tree->nodes->members, known, member)
        nearest_offer(&nearest, known);
    return FAIL(error, STATUS_ARGUMENT, "%s has no preset '%s'; the nearest is --config %.80s",
                tree->name, name, nearest.best);
}
