/* Runs a Python script for what only a Python package can do, and reads its stdout.
 *
 * Scripts are built in, by embed.process() in meson.build. One fails by sys.exit("the cause") or by
 * an exception, whose text becomes the error's; a missing package is reported with its remedy. Its
 * stderr is ours. The interpreter is that of the environment into which pip installed this program,
 * or else python3 on PATH. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

#include "common/base/status.h"

#define PYTHON_MAX_ARGUMENTS 16

struct python {
    pid_t pid;
    FILE *output; /* the script's stdout; NULL unless it runs */
    int cause;
};

/* `arguments` end with NULL, and become sys.argv[1:]. The descriptor `input` becomes the script's
 * stdin. After success, the script must be finished. */
enum status python_start(struct python *python, const char *script, const char *const *arguments,
                         int input, struct error *error);

/* If `status` is STATUS_OK, waits for the script, whose output must have ended, and returns its
 * result. Otherwise kills it, and returns `status`. */
enum status python_finish(struct python *python, enum status status, struct error *error);

/* Runs a script to its end. What it printed, less a last newline, must fit in `output` as a string.
 * The script must set deadlines for its own waits. */
enum status python_run(const char *script, const char *const *arguments, char *output, size_t size,
                       struct error *error);
