/* `gradsum-bert presets`: shows what a file of presets comes to. */
#include "worker/apps/bert/commands.h"
#include "worker/apps/bert/presets/options.h"
#include "worker/apps/bert/presets/presets.h"

static enum status show(const json_t *root, const char *name, struct error *error)
{
    const json_t *node = root;
    if (name)
        TRY(presets_find(root, name, &node, error));
    TRY(presets_check_layout(root, name ? node : NULL, error));
    if (json_dumpf(NODE_VALUE(node), stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(15)) != 0 ||
        putchar('\n') == EOF || fflush(stdout) != 0)
        return FAIL_ERRNO(error, "cannot write to stdout");
    return STATUS_OK;
}

enum status presets_command(int argc, char **argv, struct error *error)
{
    struct preset_choice choice = {0};
    struct cli_option options[PRESET_OPTION_COUNT + 1] = {0};
    preset_choice_options(&choice, options);
    const struct cli_command command = {
        .name = "gradsum-bert presets",
        .usage = "[--config-file FILE] [--config NAME]",
        .summary = "Prints one preset of 'gradsum-bert train', or all, as JSON, with aliases and\n"
                   "merge keys resolved.",
        .example = "gradsum-bert presets --config large_8x16gpu",
        .options = options,
    };
    cli_parse(&command, argc, argv);

    json_auto_t *root = NULL;
    TRY(presets_read(choice.file, &root, error));
    return show(root, choice.name, error);
}
