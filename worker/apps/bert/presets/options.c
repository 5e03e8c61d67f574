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

static enum status refuse_key(const char *key, const json_t *member, const char *nearest,
                              struct error *error)
{
    char spelled[NAME_SIZE];
    return NODE_FAIL(member, error, "unknown key '%.80s'; the nearest known one is '%s'", key,
                     strchr(key, '-') ? nearest : respell(spelled, nearest, '-', '_'));
}

static enum status find_option(const struct cli_option *options, const char *key,
                               const json_t *member, size_t *index, struct error *error)
{
    char name[NAME_SIZE];
    struct nearest nearest = {.typed = respell(name, key, '_', '-')};
    for (*index = 0; options[*index].name; ++*index) {
        if (strcmp(options[*index].name, name) == 0)
            return STATUS_OK;
        nearest_offer(&nearest, options[*index].name);
    }
    return refuse_key(key, member, nearest.best, error);
}

static bool has_sections(const json_t *preset)
{
    const char *key;
    json_t *member;
    json_object_foreach (NODE_MEMBERS(preset), key, member)
        if (NODE_MEMBERS(member) || strcmp(key, OUR_SECTION) == 0)
            return true;
    return false;
}

static enum status check_section_name(const char *key, const json_t *member, struct error *error)
{
    if (strcmp(key, OUR_SECTION) == 0 || strcmp(key, OTHER_SECTION) == 0)
        return STATUS_OK;
    if (!NODE_MEMBERS(member))
        return NODE_FAIL(member, error,
                         "unknown key '%.80s'; options are indented below '" OUR_SECTION ":'", key);
    struct nearest nearest = {.typed = key};
    nearest_offer(&nearest, OUR_SECTION);
    nearest_offer(&nearest, OTHER_SECTION);
    return refuse_key(key, member, nearest.best, error);
}

/* A preset without sections is itself the options. */
static enum status find_section(const json_t *preset, const json_t **section, struct error *error)
{
    *section = preset;
    if (!has_sections(preset))
        return STATUS_OK;
    const char *key;
    json_t *member;
    json_object_foreach (NODE_MEMBERS(preset), key, member)
        TRY(check_section_name(key, member, error));
    *section = NODE_MEMBER(preset, OUR_SECTION);
    if (!NODE_MEMBERS(*section))
        return NODE_FAIL(*section ? *section : preset, error,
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
    const char *variable = strchr(path, '$');
    if (variable)
        return FAIL(error, STATUS_ARGUMENT,
                    "has %.*s, but presets have no variables; give it as --%s, or write ~ for the "
                    "home folder",
                    (int)strcspn(variable, "/\n"), variable, option->name);
    if (strchr(path, '\n'))
        return FAIL(error, STATUS_ARGUMENT, "has a line break; write the path after its key");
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
static enum status store(const struct cli_option *option, const json_t *node, struct error *error)
{
    const char *text = NODE_TEXT(node);
    const json_t *value = NODE_VALUE(node);
    if (!text)
        return FAIL(error, STATUS_ARGUMENT, "takes one value, not a list or a mapping");
    if (json_is_null(value))
        return FAIL(error, STATUS_ARGUMENT, "has no value; write null to keep its default");
    if (option->kind == CLI_TEXT)
        return store_path(option, text, error);
    bool numeric = option->kind == CLI_INTEGER || option->kind == CLI_NUMBER;
    if (!numeric || !json_is_number(value) || !(json_is_integer(value) || strchr(text, '_')))
        return cli_store(option, text, error);
    char number[32] = "";
    json_dumpb(value, number, sizeof number - 1, JSON_ENCODE_ANY);
    const char *digits = text + strspn(text, "+-");
    if (json_is_integer(value) && digits[0] == '0' && isdigit((unsigned char)digits[1]))
        return FAIL(error, STATUS_ARGUMENT, "is %s, which YAML reads as %s; write it in decimal",
                    text, number);
    return cli_store(option, number, error);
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
static bool is_unset(const json_t *node)
{
    return json_is_null(NODE_VALUE(node)) && NODE_TEXT(node)[0];
}

/* A value that a flag overrides is checked all the same, and a null leaves the default. */
static enum status apply_section(const json_t *section, const struct cli_option *options,
                                 uint64_t *given, struct error *error)
{
    const char *key, *keys[CLI_MAX_OPTIONS] = {0}; /* of an option's two spellings, the last */
    json_t *member;
    json_object_foreach (NODE_MEMBERS(section), key, member) {
        size_t index;
        TRY(find_option(options, key, member, &index, error));
        keys[index] = is_unset(member) ? NULL : key;
    }
    uint64_t flags = *given;
    for (size_t i = 0; options[i].name; i++) {
        if (!keys[i])
            continue;
        struct cli_option option = options[i];
        max_align_t discarded;
        if (is_overridden(options, i, flags))
            option.target = &discarded;
        member = NODE_MEMBER(section, keys[i]);
        if (store(&option, member, error) != STATUS_OK) {
            error_prefix(error, "%s, line %d: %s ", NODE_FILE(member), NODE_LINE(member), keys[i]);
            return error->status;
        }
        *given |= (uint64_t)1 << i;
    }
    return STATUS_OK;
}

/* Other top-level keys may serve other programs, and a value with an anchor serves its aliases. */
static enum status refuse_unindented(const json_t *root, const struct cli_option *options,
                                     struct error *error)
{
    const char *key;
    json_t *member;
    json_object_foreach (NODE_MEMBERS(root), key, member) {
        size_t index;
        if (!NODE_TEXT(member) || NODE_ANCHOR(member))
            continue;
        bool is_option = options && find_option(options, key, member, &index, error) == STATUS_OK;
        enum status status =
            NODE_FAIL(member, error,
                      "'%.80s' belongs to no preset; an option is indented below 'train:'", key);
        if (is_option)
            return status;
        log_warning("warning: %s", error->message);
    }
    return STATUS_OK;
}

enum status presets_check_layout(const json_t *root, const json_t *chosen, struct error *error)
{
    TRY(refuse_unindented(root, NULL, error));
    const char *name, *key;
    json_t *preset, *member;
    json_object_foreach (NODE_MEMBERS(root), name, preset) {
        if ((chosen && preset != chosen) || !NODE_MEMBER(preset, OUR_SECTION))
            continue;
        json_object_foreach (NODE_MEMBERS(preset), key, member)
            if (NODE_TEXT(member))
                TRY(check_section_name(key, member, error));
    }
    return STATUS_OK;
}

static enum status apply(const struct preset_choice *choice, const struct cli_option *options,
                         uint64_t *given, struct error *error)
{
    static json_t *root; /* options point into it, as they do into argv */
    const json_t *preset, *section;
    TRY(presets_read(choice->file, &root, error));
    TRY(refuse_unindented(root, options, error));
    TRY(presets_find(root, choice->name ? choice->name : DEFAULT_PRESET, &preset, error));
    TRY(find_section(preset, &section, error));
    return apply_section(section, options, given, error);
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
