#include "worker/bert/presets/presets.h"

#include <stdlib.h>
#include <string.h>

#include "worker/bert/presets/nearest.h"
#include "worker/bert/text/whole.h"

void preset_choice_options(struct preset_choice *choice,
                           struct cli_option options[PRESET_OPTION_COUNT])
{
    options[0] = (struct cli_option){"config-file", CLI_TEXT, &choice->file, "FILE",
                                     .help = "Presets of options, in YAML (the built-in ones)"};
    options[1] = (struct cli_option){"config", CLI_TEXT, &choice->name, "NAME",
                                     .help = "The preset to take from them"};
}

static enum status parse(struct tree *tree, const char *file, struct error *error)
{
    if (!file)
        return tree_parse(tree, "the built-in bert.yaml", presets_shipped, strlen(presets_shipped),
                          error);
    struct whole_text whole;
    TRY(whole_text_read(file, &whole, error));
    enum status status = tree_parse(tree, file, whole.text, whole.length, error);
    free(whole.text);
    return status;
}

enum status presets_read(struct tree *tree, const char *file, struct error *error)
{
    *tree = (struct tree){0};
    TRY(parse(tree, file, error));
    const struct node *root = tree->root;
    if (!root || root->kind != NODE_MAPPING || root->count == 0)
        return TREE_FAIL(tree, root ? root->line : 1, error,
                         "no presets; each is a 'NAME:', with 'train:' and its options indented "
                         "below");
    return STATUS_OK;
}

enum status presets_find(const struct tree *tree, const char *name, const struct node **preset,
                         struct error *error)
{
    *preset = node_get(tree->root, name);
    if (*preset && (*preset)->kind != NODE_MAPPING)
        return TREE_FAIL(tree, (*preset)->line, error,
                         "'%s' is not a preset, which has 'train:' and its options indented below",
                         name);
    if (*preset)
        return STATUS_OK;
    struct nearest nearest = {.typed = name};
    for (size_t i = 0; i < tree->root->count; i++)
        nearest_offer(&nearest, tree->root->entries[i].key->text);
    return FAIL(error, STATUS_ARGUMENT, "%s has no preset '%s'; the nearest is --config %.80s",
                tree->name, name, nearest.best);
}
