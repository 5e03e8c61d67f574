#include "deploy/cli/ssh/relay.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/launch/news.h"
#include "deploy/cli/ssh/bootstrap.h"

enum {
    SSH_FAILED = 255
};

/* Nobody could answer a prompt, and a host that vanishes must not be waited for. */
static const char usual_ssh[] =
    "ssh -T -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=10";
static const double seconds_to_greet = 120;

/* The node's stdout or stderr. A line that outgrows the buffer is printed in pieces. */
struct output {
    int from, to; /* `from` is -1 once it has ended */
    size_t used;
    char text[64 * KIB];
};

struct relay {
    const struct relay_options *options;
    char label[384];
    pid_t ssh;
    FILE *input; /* NULL once the node has been told to stop */
    int signals, stopped_by;
    bool greeted;
    struct output outputs[2];
};

static _Noreturn void give_up(const char *what)
{
    log_error("cannot %s: %s", what, strerror(errno));
    _exit(SSH_FAILED);
}

/* A login's PATH often lacks the installation, so the far end looks first where this one is. */
static void write_far_line(char *line, size_t size)
{
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) > 0 && !strchr(self, '\''))
        snprintf(line, size, "exec env PATH='%s':\"$PATH\" gradsum " BOOTSTRAP_COMMAND,
                 dirname(self));
    else
        snprintf(line, size, "exec gradsum " BOOTSTRAP_COMMAND);
}

/* Ctrl-C would end ssh before it has seen the node out, and a prompt should fail at once. A new
 * session would do too, but would lose this one's share of the CPU. */
static void leave_terminal(void)
{
    setpgid(0, 0);
    int terminal = open("/dev/tty", O_RDWR | O_CLOEXEC);
    if (terminal >= 0)
        ioctl(terminal, TIOCNOTTY);
}

/* A shell script that gets the host as $1 and the line as $2. This machine may have no sshd. */
static char *write_script(const struct relay_options *options)
{
    const struct host *host = options->host;
    if (!options->ssh && !host->port && strcmp(host->login, "localhost") == 0)
        return "eval \"$2\"";
    char *script = NULL, port[16] = "";
    if (host->port)
        snprintf(port, sizeof port, " -p %d", host->port);
    if (asprintf(&script, "exec %s%s \"$@\"", options->ssh ? options->ssh : usual_ssh, port) < 0)
        give_up("run ssh");
    return script;
}

static _Noreturn void become_ssh(const struct relay_options *options, const int streams[3])
{
    char line[PATH_MAX + 64];
    write_far_line(line, sizeof line);
    leave_terminal();
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    for (int i = 0; i < 3; i++)
        dup2(streams[i], i);
    execl("/bin/sh", "sh", "-c", write_script(options), "sh", options->host->login, line,
          (char *)NULL);
    give_up("run ssh");
}

static void start_ssh(struct relay *relay, const struct relay_options *options)
{
    int in[2], out[2], err[2];
    if (pipe2(in, O_CLOEXEC) != 0 || pipe2(out, O_CLOEXEC) != 0 || pipe2(err, O_CLOEXEC) != 0 ||
        !(relay->input = fdopen(in[1], "w")) || (relay->ssh = fork()) < 0)
        give_up("start ssh");
    const int far_ends[3] = {in[0], out[1], err[1]};
    if (relay->ssh == 0)
        become_ssh(options, far_ends);
    for (int i = 0; i < 3; i++)
        close(far_ends[i]);
    relay->outputs[0] = (struct output){.from = out[0], .to = STDOUT_FILENO};
    relay->outputs[1] = (struct output){.from = err[0], .to = STDERR_FILENO};
}

static void watch_signals(struct relay *relay)
{
    static const int stopping[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    static const int ignored[] = {SIGPIPE, SIGUSR1, SIGUSR2};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(stopping); i++) {
        /* What nohup has made deaf stays so. */
        if (signal(stopping[i], SIG_DFL) == SIG_IGN)
            signal(stopping[i], SIG_IGN);
        else
            sigaddset(&set, stopping[i]);
    }
    for (size_t i = 0; i < COUNT_OF(ignored); i++)
        signal(ignored[i], SIG_IGN);
    sigprocmask(SIG_BLOCK, &set, NULL);
    if ((relay->signals = signalfd(-1, &set, SFD_CLOEXEC)) < 0)
        give_up("watch signals");
}

static void stop_node(struct relay *relay)
{
    struct signalfd_siginfo signal;
    if (read(relay->signals, &signal, sizeof signal) != sizeof signal || !relay->input)
        return;
    relay->stopped_by = (int)signal.ssi_signo;
    fclose(relay->input);
    relay->input = NULL;
    if (!relay->greeted)
        kill(relay->ssh, SIGTERM);
}

/* One write, so that the nodes' lines do not interleave. */
static void print_line(struct relay *relay, int to, char *text, size_t length)
{
    if (!relay->greeted && memmem(text, length, BOOTSTRAP_GREETING, strlen(BOOTSTRAP_GREETING)) &&
        to == STDOUT_FILENO) {
        relay->greeted = true;
        return;
    }
    const struct iovec parts[] = {{relay->label, strlen(relay->label)}, {text, length}, {"\n", 1}};
    if (writev(to, parts, COUNT_OF(parts)) < 0 && errno == EPIPE)
        raise(SIGTERM);
}

/* News may come in the middle of a command's line, which then goes on after it. Gives the new end.
 */
static char *take_news(const struct relay *relay, char *text, char *end)
{
    for (char *stop = NULL; (stop = memchr(text, '\n', (size_t)(end - text)));) {
        struct news news;
        if (++stop - text >= NEWS_LENGTH && news_parse(stop - NEWS_LENGTH, &news)) {
            news_write(relay->options->news_fd, news);
            memmove(stop - NEWS_LENGTH, stop, (size_t)(end - stop));
            stop -= NEWS_LENGTH;
            end -= NEWS_LENGTH;
        }
        text = stop;
    }
    return end;
}

static void pass_on(struct relay *relay, struct output *output)
{
    ssize_t got =
        read(output->from, output->text + output->used, sizeof output->text - output->used);
    char *line = output->text,
         *end = take_news(relay, line, line + output->used + (got > 0 ? got : 0));
    for (char *stop = NULL; (stop = memchr(line, '\n', (size_t)(end - line))); line = stop + 1)
        print_line(relay, output->to, line, (size_t)(stop - line));
    output->used = (size_t)(end - line);
    memmove(output->text, line, output->used);
    if (output->used == sizeof output->text || (got <= 0 && output->used > 0)) {
        print_line(relay, output->to, output->text, output->used);
        output->used = 0;
    }
    if (got <= 0)
        output->from = -1;
}

static void follow(struct relay *relay)
{
    struct output *outputs = relay->outputs;
    double deadline = clock_now() + seconds_to_greet;
    while (outputs[0].from >= 0 || outputs[1].from >= 0) {
        struct pollfd sources[] = {{.fd = outputs[0].from, .events = POLLIN},
                                   {.fd = outputs[1].from, .events = POLLIN},
                                   {.fd = relay->signals, .events = POLLIN}};
        if (poll(sources, COUNT_OF(sources), relay->greeted ? -1 : clock_ms_until(deadline)) == 0) {
            log_error("%sdid not start within %g s", relay->label, seconds_to_greet);
            _exit(SSH_FAILED);
        }
        for (int i = 0; i < 2; i++) {
            if (sources[i].revents)
                pass_on(relay, &outputs[i]);
        }
        if (sources[2].revents)
            stop_node(relay);
    }
}

/* ssh gives one status for a lost connection, a killed daemon and an exit with 255. Each is a
 * failure that the job hears of by itself, as status 1 tells the supervisor. From the scheduler,
 * though, 1 is the job's verdict. */
static int node_status(const struct relay *relay)
{
    int wait_status = 0;
    waitpid(relay->ssh, &wait_status, 0);
    int status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : SSH_FAILED;
    if (status != 0 && relay->stopped_by)
        return 128 + relay->stopped_by;
    if (!relay->greeted) {
        log_error("%scould not be started; does ssh reach it with no password, and is gradsum "
                  "installed there?",
                  relay->label);
        return status > 1 ? status : SSH_FAILED;
    }
    if (status != SSH_FAILED)
        return status;
    log_error("%swas killed or exited with 255, or its ssh connection was lost", relay->label);
    return relay->options->role == ROLE_SCHEDULER ? 128 + SIGKILL : 1;
}

void become_relay(const struct relay_options *options)
{
    static struct relay relay;
    relay.options = options;
    snprintf(relay.label, sizeof relay.label, "[%s on %s] ", options->name, options->host->login);
    start_ssh(&relay, options);
    watch_signals(&relay);
    bootstrap_write_request(relay.input, options->role, &options->variables, options->words);
    follow(&relay);
    _exit(node_status(&relay));
}
