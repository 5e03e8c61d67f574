#include "worker/apps/bert/train/recovery/detach.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/settings/launchers.h"

/* Any of them counts, even with gradsum-worker in between, which is in the same process group. */
bool detach_is_needed(void)
{
    return launchers_kill_at_once(environ);
}

static _Noreturn void end_like(int wait_status)
{
    if (WIFEXITED(wait_status))
        _exit(WEXITSTATUS(wait_status));
    int number = WTERMSIG(wait_status);
    if (number == SIGINT) /* MPICH would kill the other ranks, and report a crash */
        _exit(128 + number);
    sigset_t none;
    sigemptyset(&none);
    prctl(PR_SET_DUMPABLE, 0); /* a second core file would replace the child's */
    signal(number, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    raise(number);
    _exit(128 + number);
}

static _Noreturn void stand_in_for(pid_t child, const sigset_t *blocked)
{
    prctl(PR_SET_NAME, "gradsum-parent");
    int wait_status = 0;
    while (waitpid(child, &wait_status, WNOHANG) == 0) {
        int number = sigwaitinfo(blocked, NULL);
        if (number > 0 && number != SIGCHLD)
            kill(child, number);
    }
    end_like(wait_status);
}

enum status detach_from_launcher(struct error *error)
{
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid(), child = fork();
    if (child < 0)
        return FAIL_ERRNO(error, "cannot start a process");
    if (child > 0)
        stand_in_for(child, &all);

    setpgid(0, 0);
    signal(SIGTERM, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        raise(SIGTERM);
    sigdelset(&before, SIGTERM);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return STATUS_OK;
}
