#include "common/net/splicer.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/base/util.h"

#define PIPE_BYTES (512 * KIB)

static bool open_pipe(struct splicer *splicer)
{
    if (splicer->is_open || splicer->is_refused ||
        pipe2(splicer->pipe, O_NONBLOCK | O_CLOEXEC) != 0)
        return splicer->is_open;
    fcntl(splicer->pipe[1], F_SETPIPE_SZ,
          (int)PIPE_BYTES); /* a smaller one only takes more calls */
    return splicer->is_open = true;
}

void splicer_close(struct splicer *splicer)
{
    int cause = errno;
    if (splicer->is_open) {
        close(splicer->pipe[0]);
        close(splicer->pipe[1]);
    }
    splicer->is_open = false;
    errno = cause;
}

/* What the socket does not take is dropped with the pipe. */
static ssize_t empty_pipe(struct splicer *splicer, int fd, size_t bytes, bool more_follows)
{
    unsigned flags = SPLICE_F_NONBLOCK | (more_follows ? SPLICE_F_MORE : 0);
    size_t sent = 0;
    while (sent < bytes) {
        ssize_t moved = splice(splicer->pipe[0], NULL, fd, NULL, bytes - sent, flags);
        if (moved <= 0) {
            splicer_close(splicer);
            return sent > 0 ? (ssize_t)sent : -1;
        }
        sent += (size_t)moved;
    }
    return (ssize_t)sent;
}

/* As against what the socket has to say. */
static bool is_refusal(int cause)
{
    return cause == ENOSYS || cause == EPERM || cause == EACCES || cause == EINVAL ||
           cause == EFAULT || cause == ENOMEM || cause == EOPNOTSUPP;
}

ssize_t splicer_send(struct splicer *splicer, int fd, const struct msghdr *message, size_t *bytes)
{
    if (!open_pipe(splicer))
        return sendmsg(fd, message, MSG_NOSIGNAL);
    ssize_t taken =
        vmsplice(splicer->pipe[1], message->msg_iov, message->msg_iovlen, SPLICE_F_NONBLOCK);
    ssize_t sent = taken > 0 ? empty_pipe(splicer, fd, (size_t)taken, (size_t)taken < *bytes) : -1;
    if (taken > 0 && (sent > 0 || !is_refusal(errno))) {
        *bytes = (size_t)taken;
        return sent;
    }
    splicer_close(splicer);
    splicer->is_refused = true;
    return sendmsg(fd, message, MSG_NOSIGNAL);
}
