/* A file of presets, whose "default" gives the trainer its options. */
#include <setjmp.h>
#include <stdlib.h>

#include "tests/fuzz/rig/fuzz.h"
#include "worker/apps/bert/presets/presets.h"
#include "worker/apps/bert/train/options.h"

/* The trainer exits after a mistake, and keeps the presets until it does. */
static jmp_buf refusal;
static json_t *kept;

WRAP(void, cli_refuse)(const struct cli_command *command, const char *format, ...)
{
    (void)command, (void)format;
    longjmp(refusal, 1);
}

WRAP(enum status, presets_read)(const char *file, json_t **root, struct error *error)
{
    enum status status = __real_presets_read(file, root, error);
    kept = *root;
    if (accepted(status, error)) {
        /* As `gradsum-bert presets` prints it. */
        char *text = json_dumps(NODE_VALUE(kept), 0);
        REQUIRE(text);
        free(text);
    }
    return status;
}

static bool parse_options(const char *path)
{
    char *words[] = {"train",      "--data=in", "--output=out", "--steps=100", "--config-file",
                     (char *)path, NULL};
    if (setjmp(refusal) != 0)
        return false;
    struct train_options options;
    options_parse(&options, COUNT_OF(words) - 1, words);
    REQUIRE(options.steps == 100 && options.long_steps <= options.steps);
    char recipe[2048];
    options_describe(&options, recipe, sizeof recipe);
    return true;
}

bool fuzz(struct input input)
{
    bool is_parsed = parse_options(scratch_write("presets.yaml", input));
    json_decref(kept);
    return is_parsed;
}
