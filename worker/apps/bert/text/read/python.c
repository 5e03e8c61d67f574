#include "worker/apps/bert/text/read/python.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

extern const char run_script_py[];

enum {
    CAUSE_FILENO = 3
};

/* A virtual environment's commands work without its being activated, so PATH may not lead to it. */
static const char *find_interpreter(char path[PATH_MAX + 16])
{
    if (!IN_WHEEL || !realpath("/proc/self/exe", path))
        return "python3";
    snprintf(strrchr(path, '/'), 16, "/python3");
    return access(path, X_OK) == 0 ? path : "python3";
}

/* Returns an errno. */
static int spawn(struct python *python, const char *script, const char *const *arguments, int input,
                 int output)
{
    char path[PATH_MAX + 16];
    const char *words[4 + PYTHON_MAX_ARGUMENTS + 1] = {find_interpreter(path), "-c", run_script_py,
                                                       script};
    for (size_t i = 0; arguments[i]; i++) {
        assert(i < PYTHON_MAX_ARGUMENTS);
        words[4 + i] = arguments[i];
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, python->cause, CAUSE_FILENO);
    int problem = posix_spawnp(&python->pid, words[0], &actions, NULL, (char **)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    return problem;
}

enum status python_start(struct python *python, const char *script, const char *const *arguments,
                         int input, struct error *error)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return FAIL_ERRNO(error, "cannot start Python");
    FILE *output = fdopen(ends[0], "rb");
    *python = (struct python){.cause = memfd_create("cause", MFD_CLOEXEC)};
    int problem =
        python->cause < 0 || !output ? errno : spawn(python, script, arguments, input, ends[1]);
    close(ends[1]);
    if (!problem) {
        python->output = output;
        return STATUS_OK;
    }
    output ? fclose(output) : close(ends[0]);
    close(python->cause);
    return FAIL(error, STATUS_UNSUPPORTED,
                "Python 3.10 or later is needed on PATH, but python3 cannot be run: %s",
                strerror(problem));
}

static enum status explain_end(const struct python *python, int end, struct error *error)
{
    char cause[sizeof error->message] = "";
    if (WIFSIGNALED(end))
        return FAIL(error, STATUS_ABORTED, "Python was ended by a signal (%s)",
                    strsignal(WTERMSIG(end)));
    if (pread(python->cause, cause, sizeof cause - 1, 0) > 0)
        return FAIL(error, STATUS_ARGUMENT, "%s", cause);
    return FAIL(error, STATUS_UNSUPPORTED,
                "python3 failed with status %d; Python 3.10 or later is needed", WEXITSTATUS(end));
}

enum status python_finish(struct python *python, enum status status, struct error *error)
{
    int end = 0;
    if (status)
        kill(python->pid, SIGKILL);
    fclose(python->output);
    python->output = NULL;
    if (TEMP_FAILURE_RETRY(waitpid(python->pid, &end, 0)) < 0 && !status)
        status = FAIL_ERRNO(error, "cannot learn how Python ended");
    if (!status && end != 0)
        status = explain_end(python, end, error);
    close(python->cause);
    return status;
}

enum status python_run(const char *script, const char *const *arguments, char *output, size_t size,
                       struct error *error)
{
    struct python python;
    TRY(python_start(&python, script, arguments, STDIN_FILENO, error));
    size_t length = fread(output, 1, size - 1, python.output);
    output[length - (length > 0 && output[length - 1] == '\n')] = '\0';
    bool is_whole = feof(python.output);
    return python_finish(
        &python,
        is_whole ? STATUS_OK : FAIL(error, STATUS_SYSTEM, "cannot read all of Python's output"),
        error);
}
