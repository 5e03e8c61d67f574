/* There are two processes. The one that was started only relays signals, through a pipe, to a
 * keeper, which is the children's parent. Whichever of the two is killed, the other cleans up. */
#include "common/launch/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/launch/descendants.h"
#include "common/launch/replacement.h"

static const double seconds_to_report = 5; /* from a failure to SIGTERM for the others */
static const double seconds_to_linger = 2; /* for what outlasts the children that matter */
static const double seconds_to_obey = 5;   /* from SIGTERM to SIGKILL, for the same */

static const int watched_signals[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

struct relayed_signal {
    int number;
    bool from_keyboard; /* so the whole process group has it already */
};

enum phase {
    PHASE_RUNNING,
    PHASE_INTERRUPTED, /* by the user's signal */
    PHASE_ENDING,      /* by our SIGTERM */
    PHASE_OVER,
};

struct keeper {
    const struct family *family;
    enum phase phase;
    double deadline; /* of the phase */
    struct job_view job;
    int status;
    bool has_told_of_loss;
    pid_t messenger; /* the process that does so; 0 if there is none */
};

static int exit_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

/* Any other signal that is relayed tells the children to stop. */
static bool is_users_own(int signal)
{
    return signal == SIGUSR1 || signal == SIGUSR2;
}

static int report_errno(const char *what)
{
    log_error("cannot %s: %s", what, strerror(errno));
    return 1;
}

/* ---- The keeper ---- */

static bool start_child(const struct family *family, int index)
{
    pid_t keeper = getpid();
    pid_t pid = fork();
    if (pid != 0) {
        family->children[index].pid = pid;
        family->children[index].serves_since = clock_now();
        return pid > 0;
    }
    if (family->children[index].auxiliary)
        signal(SIGINT, SIG_IGN);
    if (family->children[index].vital)
        signal(SIGTERM, SIG_IGN);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    /* In case both supervising processes are killed at once. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == keeper)
        family->become(family->user, index);
    _exit(1);
}

/* The auxiliary children stay, so that the others can finish a step and save it. */
static void signal_children(const struct family *family, int signal, bool with_descendants)
{
    if (with_descendants && descendants_signal(signal))
        return;
    for (int i = 0; i < family->count; i++) {
        if (family->children[i].pid > 0 && !family->children[i].auxiliary)
            kill(family->children[i].pid, signal);
    }
}

static void enter(struct keeper *keeper, enum phase phase, double seconds)
{
    keeper->phase = phase;
    keeper->deadline = clock_now() + seconds;
}

static void hasten(struct keeper *keeper, double seconds)
{
    keeper->deadline = fmin(keeper->deadline, clock_now() + seconds);
}

/* Ctrl-C can end a child before it is relayed, but it has reached this process by then. */
static bool interrupt_is_pending(void)
{
    sigset_t pending;
    return sigpending(&pending) == 0 && sigismember(&pending, SIGINT);
}

struct ending {
    char text[128];
};

static struct ending describe_ending(const struct child *child, int wait_status)
{
    struct ending ending;
    if (WIFSIGNALED(wait_status))
        snprintf(ending.text, sizeof ending.text, "%s was ended by signal %d (%s)", child->name,
                 WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
    else
        snprintf(ending.text, sizeof ending.text, "%s exited with status %d", child->name,
                 WEXITSTATUS(wait_status));
    return ending;
}

static void record_failure(struct keeper *keeper, const struct child *child, int wait_status)
{
    int status = status_prefer(keeper->status, exit_status(wait_status));
    if (status == keeper->status)
        return;
    keeper->status = status;
    if (keeper->phase != PHASE_RUNNING)
        return;
    hasten(keeper, seconds_to_report);
    if (interrupt_is_pending())
        return;
    struct ending ending = describe_ending(child, wait_status);
    log_error("%s", ending.text);
    if (keeper->family->failed)
        keeper->family->failed(keeper->family->user, ending.text);
}

static void tell_of_loss(struct keeper *keeper, const struct child *child, int wait_status)
{
    const struct family *family = keeper->family;
    if (!family->lost || keeper->has_told_of_loss || keeper->job.has_begun)
        return;
    keeper->has_told_of_loss = true;
    if ((keeper->messenger = fork()) != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    family->lost(family->user, (int)(child - family->children),
                 describe_ending(child, wait_status).text);
    _exit(0);
}

/* Any other status says that it could not even start, and the others would wait for it in vain. */
static bool is_bearable(const struct child *child, int wait_status)
{
    return child->expendable && (WIFSIGNALED(wait_status) || WEXITSTATUS(wait_status) == 1);
}

/* Nothing has failed, and nobody has been told to stop. */
static bool is_calm(const struct keeper *keeper)
{
    return keeper->phase == PHASE_RUNNING && keeper->status == 0;
}

static bool runs_command(const struct child *child)
{
    return child->pid > 0 && !child->auxiliary && !replacement_is_waiting(child);
}

static bool awaits_children(const struct keeper *keeper, bool with_stragglers)
{
    for (int i = 0; i < keeper->family->count; i++) {
        const struct child *child = &keeper->family->children[i];
        if (runs_command(child) &&
            (with_stragglers || !replacement_is_straggler(&keeper->job, child)))
            return true;
    }
    return false;
}

static void hasten_if_done(struct keeper *keeper)
{
    if (awaits_children(keeper, false))
        return;
    if (awaits_children(keeper, true)) {
        hasten(keeper, keeper->family->seconds_of_silence);
        return;
    }
    if (keeper->messenger > 0)
        kill(keeper->messenger, SIGKILL);
    /* Children that forward signals have seen their own descendants out. */
    bool is_done = keeper->phase != PHASE_RUNNING && keeper->family->children_forward;
    hasten(keeper, is_done ? 0 : seconds_to_linger);
}

static void hear_news(struct keeper *keeper)
{
    for (struct news news; keeper->family->read_news(keeper->family->user, &news);) {
        replacement_hear(&keeper->job, news);
        if (news.standing == STANDING_MOVED)
            continue;
        if (is_calm(keeper))
            keeper->deadline = INFINITY; /* the job may have seemed to be over */
        hasten_if_done(keeper);
    }
}

static bool is_excused(struct keeper *keeper, struct child *child, int wait_status)
{
    int status = exit_status(wait_status);
    if (!is_calm(keeper) || interrupt_is_pending())
        return replacement_is_waiting(child) || replacement_is_straggler(&keeper->job, child) ||
               (child->vital && keeper->job.has_begun && (status > 1 || child->is_replacement));
    if (!replacement_excuses(&keeper->job, child, status))
        return false;
    if (status != 0 && !keeper->job.has_ended_well)
        log_warning("%s", describe_ending(child, wait_status).text);
    return true;
}

static void record_exit(struct keeper *keeper, struct child *child, int wait_status)
{
    hear_news(keeper);
    child->pid = 0;
    if (!is_excused(keeper, child, wait_status) && wait_status != 0 &&
        keeper->phase != PHASE_ENDING) {
        bool bearable = is_bearable(child, wait_status);
        if (!bearable)
            record_failure(keeper, child, wait_status);
        if (awaits_children(keeper, true) && (bearable || keeper->phase == PHASE_INTERRUPTED))
            tell_of_loss(keeper, child, wait_status);
    }
    hasten_if_done(keeper);
}

static void start_again(struct keeper *keeper, struct child *child)
{
    log_warning("starting %s again", child->name);
    child->is_replacement = true;
    child->standing = STANDING_OUTSIDE;
    child->has_moved = false;
    child->due_at = 0;
    if (start_child(keeper->family, (int)(child - keeper->family->children)))
        return;
    report_errno("start a process");
    child->due_at = clock_now() + child->pause;
}

/* Adopted orphans are reaped too, and the work is over when there is nobody left. */
static void reap(struct keeper *keeper, int deaths)
{
    struct signalfd_siginfo death;
    if (read(deaths, &death, sizeof death) < 0)
        return;
    int wait_status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0) {
        if (pid == keeper->messenger)
            keeper->messenger = 0;
        for (int i = 0; i < keeper->family->count; i++) {
            if (keeper->family->children[i].pid == pid)
                record_exit(keeper, &keeper->family->children[i], wait_status);
        }
    }
    if (pid < 0)
        keeper->phase = PHASE_OVER;
}

static void obey(struct keeper *keeper, int relay)
{
    const struct family *family = keeper->family;
    struct relayed_signal signal;
    if (read(relay, &signal, sizeof signal) != sizeof signal ||
        (signal.from_keyboard && keeper->phase != PHASE_RUNNING)) {
        keeper->phase = PHASE_OVER; /* the other process was killed, or a second Ctrl-C */
    } else if (is_users_own(signal.number)) {
        signal_children(family, signal.number, false);
    } else {
        if (!signal.from_keyboard)
            signal_children(family, signal.number, !family->children_forward);
        if (is_calm(keeper) && awaits_children(keeper, true))
            keeper->job.loss = 0;
        if (keeper->phase == PHASE_RUNNING)
            enter(keeper, PHASE_INTERRUPTED, family->seconds_to_save);
    }
}

static void pass_deadline(struct keeper *keeper)
{
    const struct family *family = keeper->family;
    if (clock_now() >= replacement_end_of_doubt(&keeper->job))
        keeper->status = status_prefer(keeper->status, 1);
    bool awaits = awaits_children(keeper, false);
    if (keeper->phase != PHASE_RUNNING || (!awaits && family->children_forward)) {
        keeper->phase = PHASE_OVER;
        return;
    }
    signal_children(family, SIGTERM, !family->children_forward);
    signal_children(family, SIGCONT, true);
    enter(keeper, PHASE_ENDING, awaits ? family->seconds_to_save : seconds_to_obey);
}

static void watch(struct keeper *keeper, int relay, int deaths)
{
    while (keeper->phase != PHASE_OVER) {
        struct pollfd sources[] = {{.fd = relay, .events = POLLIN},
                                   {.fd = deaths, .events = POLLIN},
                                   {.fd = keeper->family->news_fd, .events = POLLIN}};
        struct child *next = is_calm(keeper) ? replacement_next(&keeper->job) : NULL;
        double deadline = keeper->deadline;
        if (keeper->phase == PHASE_RUNNING)
            deadline = fmin(deadline, replacement_end_of_doubt(&keeper->job));
        poll(sources, COUNT_OF(sources),
             clock_ms_until(fmin(deadline, next ? next->due_at : INFINITY)));
        if (sources[0].revents)
            obey(keeper, relay);
        else if (sources[1].revents)
            reap(keeper, deaths);
        else if (sources[2].revents)
            hear_news(keeper);
        else if (clock_now() >= deadline)
            pass_deadline(keeper);
        else if (next && clock_now() >= next->due_at)
            start_again(keeper, next);
    }
}

static int keep(const struct family *family, int relay)
{
    prctl(PR_SET_NAME, "gradsum-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    int deaths = signalfd(-1, &blocked, SFD_CLOEXEC | SFD_NONBLOCK);
    if (deaths < 0)
        return report_errno("watch child processes");

    struct keeper keeper = {.family = family, .deadline = INFINITY, .job.family = family};
    for (int i = 0; i < family->count && keeper.phase == PHASE_RUNNING; i++) {
        if (!start_child(family, i)) {
            keeper.status = report_errno("start a process");
            keeper.phase = PHASE_OVER;
        }
    }
    watch(&keeper, relay, deaths);
    descendants_kill();
    int status =
        status_prefer(keeper.job.loss, status_prefer(keeper.status, keeper.job.has_verdict));
    return status == 0 && awaits_children(&keeper, false) ? 128 + SIGKILL : status;
}

/* ---- The process that was started ---- */

static sigset_t block_signals(void)
{
    sigset_t blocked;
    sigemptyset(&blocked);
    for (size_t i = 0; i < COUNT_OF(watched_signals); i++) {
        int number = watched_signals[i];
        /* A shell starts background jobs deaf to Ctrl-C. Only nohup's deafness is kept. */
        if (signal(number, SIG_DFL) == SIG_IGN && number == SIGHUP)
            signal(number, SIG_IGN);
        else
            sigaddset(&blocked, number);
    }
    /* A closed stderr must not end the supervision. */
    sigset_t with_pipe = blocked;
    sigaddset(&with_pipe, SIGPIPE);
    sigprocmask(SIG_BLOCK, &with_pipe, NULL);
    return blocked;
}

/* Returns the keeper's wait status. */
static int relay_signals(const sigset_t *signals, pid_t keeper, int relay, sigset_t *received)
{
    for (;;) {
        siginfo_t info;
        int number = sigwaitinfo(signals, &info);
        if (number > 0 && number != SIGCHLD && !is_users_own(number))
            sigaddset(received, number);
        int wait_status = 0;
        for (pid_t pid = 0; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
            if (pid == keeper)
                return wait_status;
        }
        if (number < 0 || number == SIGCHLD)
            continue;
        struct relayed_signal signal = {number, info.si_code == SI_KERNEL && number != SIGHUP};
        if (write(relay, &signal, sizeof signal) < 0 && errno != EPIPE)
            report_errno("pass a signal on");
    }
}

int supervise(const struct family *family)
{
    sigset_t signals = block_signals();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    int relay[2];
    if (pipe2(relay, O_CLOEXEC) != 0)
        return report_errno("make a pipe");
    fflush(NULL);
    pid_t keeper = fork();
    if (keeper < 0)
        return report_errno("start a process");
    close(relay[keeper == 0 ? 1 : 0]);
    if (keeper == 0)
        _exit(keep(family, relay[0]));

    sigset_t received;
    sigemptyset(&received);
    int wait_status = relay_signals(&signals, keeper, relay[1], &received);
    close(relay[1]);
    if (WIFSIGNALED(wait_status))
        descendants_kill();
    if (family->was_told_to_stop)
        *family->was_told_to_stop = !sigisemptyset(&received);
    if (sigismember(&received, SIGINT) && exit_status(wait_status) == 128 + SIGINT) {
        raise(SIGINT);
        sigprocmask(SIG_UNBLOCK, &signals, NULL);
    }
    return exit_status(wait_status);
}
