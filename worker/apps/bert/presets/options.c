#include "worker/apps/bert/presets/options.h"

#include <assert.h>
#include <ctype.h>
#include <glob.h>
#include <string.h>

#include "common/base/log.h"
#include "worker/apps/bert/presets/nearest.h"
#include "worker/apps/bert/presets/presets.h"

#define DEFAULT_PRESET "default"
#define OUR_SECTION "train"
#define OTHER_SECTION "eval"

enum {
    NAME_SIZE = 128
};

static const char *respell(char spelled[NAME_SIZE], const char *name, char from, char to)
{
    snprintf(spelled, NAME_SIZE, "%s", name);
    for (char *at = spelled; (at = strchr(at, from));)
        *at = to;
    return spelled;
}

static enum status refuse_key(const struct tree *tree, const struct node *key, const char *nearest,
                              struct error *error)
{
    char spelled[NAME_SIZE];
    return TREE_FAIL(tree, key->line, error, "unknown key '%.80s'; the nearest known one is '%s'",
                     key->text,
                     strchr(key->text, '-') ? nearest : respell(spelled, nearest, '-', '_'));
}

static enum status find_option(const struct tree *tree, const struct cli_option *options,
                               const struct node *key, size_t *index, struct error *error)
{
    char name[NAME_SIZE];
    struct nearest nearest = {.typed = respell(name, key->text, '_', '-')};
    for (*index = 0; options[*index].name; ++*index) {
        if (strcmp(options[*index].name, name) == 0)
            return STATUS_OK;
        nearest_offer(&nearest, options[*index].name);
    }
    return refuse_key(tree, key, nearest.best, error);
}

static bool has_sections(const struct node *preset)
{
    const char *name;
    json_t *value;
    json_object_foreach (preset->meaning, name, value) {
        if (json_is_object(value) || strcmp(name, OUR_SECTION) == 0)
            return true;
    }
    return false;
}

static enum status check_section_name(const struct tree *tree, struct entry entry,
                                      struct error *error)
{
    const struct node *key = entry.key;
    if (strcmp(key->text, OUR_SECTION) == 0 || strcmp(key->text, OTHER_SECTION) == 0)
        return STATUS_OK;
    if (!entry.value->members)
        return TREE_FAIL(tree, key->line, error,
                         "unknown key '%.80s'; options are indented below '" OUR_SECTION ":'",
                         key->text);
    struct nearest nearest = {.typed = key->text};
    nearest_offer(&nearest, OUR_SECTION);
    nearest_offer(&nearest, OTHER_SECTION);
    return refuse_key(tree, key, nearest.best, error);
}

/* A preset without sections is itself the options. */
static enum status find_section(const struct tree *tree, const struct node *preset,
                                const struct node **section, struct error *error)
{
    *section = preset;
    if (!has_sections(preset))
        return STATUS_OK;
    const char *name;
    json_t *member;
    json_object_foreach (preset->members, name, member)
        TRY(check_section_name(tree, tree_entry(tree, member), error));
    *section = tree_get(tree, preset, OUR_SECTION);
    if (!*section || !(*section)->members)
        return TREE_FAIL(tree, (*section ? *section : preset)->line, error,
                         "the preset has no options below '" OUR_SECTION ":'");
    return STATUS_OK;
}

/* Every text is a path, and no shell has seen it. Only its first part goes through glob(), so that
 * the rest is taken as written. */
static enum status store_path(const struct cli_option *option, const char *path,
                              struct error *error)
{
    static json_t *expanded; /* options point into it */
    char first[NAME_SIZE];
    int length = (int)strcspn(path, "/");
    snprintf(first, sizeof first, "%.*s", length, path);
    if (path[0] == '$')
        return FAIL(error, STATUS_ARGUMENT,
                    "starts with %s, but presets have no variables; the home folder is ~", first);
    if (path[0] != '~')
        return cli_store(option, path, error);
    glob_t home;
    if (glob(first, GLOB_TILDE_CHECK, NULL, &home) != 0)
        return FAIL(error, STATUS_ARGUMENT, "starts with %s, which is nobody's home folder", first);
    json_t *whole = json_sprintf("%s%s", home.gl_pathv[0], path + length);
    globfree(&home);
    expanded = expanded ? expanded : json_array();
    if (json_array_append_new(expanded, whole) != 0)
        return FAIL_MEMORY(error, "a path");
    return cli_store(option, json_string_value(whole), error);
}

/* Rewrites YAML's numbers, such as 10_000, as a flag would have them. Words that YAML takes for
 * something else, such as a folder called 2024 or the choice "off", are taken as written. */
static enum status store(const struct cli_option *option, const struct node *value,
                         struct error *error)
{
    if (!value->text)
        return FAIL(error, STATUS_ARGUMENT, "takes one value, not a list or a mapping");
    if (json_is_null(value->meaning))
        return FAIL(error, STATUS_ARGUMENT, "has no value; write null to keep its default");
    if (option->kind == CLI_TEXT)
        return store_path(option, value->text, error);
    bool numeric = option->kind == CLI_INTEGER || option->kind == CLI_NUMBER;
    if (!numeric || !json_is_number(value->meaning))
        return cli_store(option, value->text, error);
    const char *digits = value->text + strspn(value->text, "+-");
    bool octal =
        json_is_integer(value->meaning) && digits[0] == '0' && isdigit((unsigned char)digits[1]);
    if (octal || strchr(digits, ':'))
        return FAIL(error, STATUS_ARGUMENT, "is %s, which YAML reads as %.15g; write it in decimal",
                    value->text, json_number_value(value->meaning));
    if (json_is_real(value->meaning) && !strchr(digits, '_'))
        return cli_store(option, value->text, error);
    char text[32];
    if (json_is_real(value->meaning))
        snprintf(text, sizeof text, "%.17g", json_real_value(value->meaning));
    else
        snprintf(text, sizeof text, "%lld", json_integer_value(value->meaning));
    return cli_store(option, text, error);
}

static bool is_overridden(const struct cli_option *options, size_t index, uint64_t flags)
{
    int group = options[index].group;
    for (size_t i = 0; options[i].name; i++)
        if (flags >> i & 1 && (i == index || (group && options[i].group == group)))
            return true;
    return false;
}

/* A value left empty is more likely forgotten than meant as null. */
static bool is_unset(const struct node *value)
{
    return json_is_null(value->meaning) && value->text[0];
}

/* A value that a flag overrides is checked all the same, and a null leaves the default. */
static enum status apply_section(const struct tree *tree, const struct node *section,
                                 const struct cli_option *options, uint64_t *given,
                                 struct error *error)
{
    struct entry last[CLI_MAX_OPTIONS] = {0}; /* a key has two spellings */
    const char *name;
    json_t *member;
    json_object_foreach (section->members, name, member) {
        size_t index;
        TRY(find_option(tree, options, tree_entry(tree, member).key, &index, error));
        last[index] = tree_entry(tree, member);
    }
    uint64_t flags = *given;
    for (size_t i = 0; options[i].name; i++) {
        if (!last[i].key || is_unset(last[i].value))
            continue;
        struct cli_option option = options[i];
        max_align_t discarded;
        if (is_overridden(options, i, flags))
            option.target = &discarded;
        if (store(&option, last[i].value, error) != STATUS_OK) {
            error_prefix(error, "%s, line %d: %s ", tree->name, last[i].key->line,
                         last[i].key->text);
            return error->status;
        }
        *given |= (uint64_t)1 << i;
    }
    return STATUS_OK;
}

/* Other top-level keys may serve other programs, and a value with an anchor serves its aliases. */
static enum status refuse_unindented(const struct tree *tree, const struct cli_option *options,
                                     struct error *error)
{
    const char *name;
    json_t *member;
    json_object_foreach (tree->nodes->members, name, member) {
        struct entry entry = tree_entry(tree, member);
        size_t index;
        if (!entry.value->text || entry.value->has_anchor)
            continue;
        bool is_option =
            options && find_option(tree, options, entry.key, &index, error) == STATUS_OK;
        enum status status =
            TREE_FAIL(tree, entry.key->line, error,
                      "'%.80s' belongs to no preset; an option is indented below 'train:'", name);
        if (is_option)
            return status;
        log_warning("warning: %s", error->message);
    }
    return STATUS_OK;
}

enum status presets_check_layout(const struct tree *tree, const struct node *chosen,
                                 struct error *error)
{
    TRY(refuse_unindented(tree, NULL, error));
    const char *name, *key;
    json_t *outer, *inner;
    json_object_foreach (tree->nodes->members, name, outer) {
        const struct node *preset = tree_entry(tree, outer).value;
        if ((chosen && preset != chosen) || !tree_get(tree, preset, OUR_SECTION))
            continue;
        json_object_foreach (preset->members, key, inner)
            if (tree_entry(tree, inner).value->text)
                TRY(check_section_name(tree, tree_entry(tree, inner), error));
    }
    return STATUS_OK;
}

static enum status apply(const struct preset_choice *choice, const struct cli_option *options,
                         uint64_t *given, struct error *error)
{
    static struct tree tree; /* options point into it, as they do into argv */
    const struct node *preset, *section;
    TRY(presets_read(&tree, choice->file, error));
    TRY(refuse_unindented(&tree, options, error));
    TRY(presets_find(&tree, choice->name ? choice->name : DEFAULT_PRESET, &preset, error));
    TRY(find_section(&tree, preset, &section, error));
    return apply_section(&tree, section, options, given, error);
}

void preset_parse(const struct cli_command *command, int argc, char **argv)
{
    struct cli_option options[CLI_MAX_OPTIONS + 1] = {0};
    size_t count = 0;
    for (; command->options[count].name; count++) {
        assert(count + PRESET_OPTION_COUNT < CLI_MAX_OPTIONS);
        options[count] = command->options[count];
    }
    struct preset_choice choice = {0};
    preset_choice_options(&choice, &options[count]);
    struct cli_command extended = *command;
    extended.options = options;

    uint64_t given;
    struct error error;
    cli_read(&extended, argc, argv, &given);
    if ((choice.file || choice.name) && apply(&choice, command->options, &given, &error))
        cli_refuse(command, "%s", error.message);
    cli_require(command, given);
}
