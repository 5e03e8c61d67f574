/* A request is strings that each end with NUL: the greeting, the role, the folder, the number of
 * words, the words, NAME=value for each variable, and an empty string. */
#include "deploy/cli/ssh/bootstrap.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/parse.h"
#include "common/launch/news.h"
#include "deploy/cli/commands.h"

static const char *const carried[] = {
    "DMLC_",
    "BYTEPS_",
    "GRADSUM_",
    "PS_",
    "MASTER_",
    "NCCL_",
    "GLOO_",
    "PATH=",
    "LD_LIBRARY_PATH=",
    "PYTHONPATH=",
    "SLURM_RESTART_COUNT=",
};

static bool is_carried(const char *entry, const struct cli_list *variables)
{
    for (size_t i = 0; i < COUNT_OF(carried); i++) {
        if (starts_with(entry, carried[i]))
            return true;
    }
    for (int i = 0; i < variables->count; i++) {
        size_t length = strlen(variables->items[i]);
        if (strncmp(entry, variables->items[i], length) == 0 && entry[length] == '=')
            return true;
    }
    return false;
}

void bootstrap_write_request(FILE *stream, enum role role, const struct cli_list *variables,
                             char *const *words)
{
    char folder[PATH_MAX];
    int count = 0;
    while (words[count])
        count++;
    fprintf(stream, "%s%c%d%c%s%c%d%c", BOOTSTRAP_GREETING, 0, (int)role, 0,
            getcwd(folder, sizeof folder) ? folder : ".", 0, count, 0);
    for (int i = 0; i < count; i++)
        fprintf(stream, "%s%c", words[i], 0);
    for (char **entry = environ; *entry; entry++) {
        if (is_carried(*entry, variables))
            fprintf(stream, "%s%c", *entry, 0);
    }
    fputc(0, stream);
    fflush(stream);
}

static const struct cli_command command = {
    .name = "gradsum " BOOTSTRAP_COMMAND,
    .usage = "",
    .summary = "The far end of 'gradsum run' with host files, which starts it through ssh.",
    .example = "gradsum run --worker-hostfile workers -- gradsum-bench",
};

/* The strings last until the process is replaced. */
static char *read_string(void)
{
    char *text = NULL;
    size_t room = 0;
    ssize_t length = getdelim(&text, &room, 0, stdin);
    if (length <= 0 || text[length - 1] != 0)
        cli_refuse(&command, "the request on stdin ends early");
    return text;
}

static int read_number(int most)
{
    char *text = read_string();
    int64_t number = 0;
    if (!parse_integer(text, &number) || number < 0 || number > most)
        cli_refuse(&command, "the request on stdin is damaged");
    free(text);
    return (int)number;
}

static char **read_words(void)
{
    int count = read_number(INT_MAX - 1);
    char **words = calloc((size_t)count + 1, sizeof *words);
    if (!words)
        cli_refuse(&command, "out of memory for %d words", count);
    for (int i = 0; i < count; i++)
        words[i] = read_string();
    return words;
}

/* The kernel sends the signal, also after exec, so no process has to stay behind and watch. */
static bool end_with_stdin(int signal)
{
    int line = dup(STDIN_FILENO);
    struct pollfd closed = {.fd = line, .events = POLLIN};
    if (line < 0 || fcntl(line, F_SETOWN, getpid()) != 0 || fcntl(line, F_SETSIG, signal) != 0 ||
        fcntl(line, F_SETFL, O_ASYNC) != 0 || !freopen("/dev/null", "r", stdin))
        return false;
    if (poll(&closed, 1, 0) > 0)
        raise(signal);
    return true;
}

int bootstrap_main(int argc, char **argv)
{
    cli_parse(&command, argc, argv);
    char *greeting = read_string();
    if (strcmp(greeting, BOOTSTRAP_GREETING) != 0)
        cli_refuse(&command, "the request is for '%.40s', but this host has gradsum %s", greeting,
                   GRADSUM_VERSION_STRING);
    free(greeting);
    enum role role = (enum role)read_number(ROLE_SCHEDULER);
    char *folder = read_string();
    if (chdir(folder) != 0 && role == ROLE_WORKER)
        log_warning("cannot enter %s: %s; running in the login's folder", folder, strerror(errno));
    free(folder);
    char **words = read_words();
    char *entry = NULL;
    while ((entry = read_string())[0])
        putenv(entry);
    free(entry);

    /* SIGTERM to the scheduler would end the job, which can go on without it. */
    if (!end_with_stdin(role == ROLE_SCHEDULER ? SIGKILL : SIGTERM))
        cli_refuse(&command, "cannot watch stdin: %s", strerror(errno));
    puts(BOOTSTRAP_GREETING);
    fflush(stdout);
    if (role == ROLE_WORKER)
        news_direct_to(STDOUT_FILENO);
    become_daemon(role, words);
}
