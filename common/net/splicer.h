/* Hands memory to a socket without a copy. The kernel sends from the pages themselves, so they must
 * not change until the peer has read them; they may be unmapped at any time.
 *
 * The pages pass through a pipe that is empty between calls, so one splicer serves all of a
 * thread's sockets. That thread must block SIGPIPE. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#include "common/base/util.h"

/* Below this, a copy costs less than lending the pages. */
#define LEAST_LENT_BYTES (12 * KIB)

/* Starts zeroed. */
struct splicer {
    int pipe[2];
    bool is_open;
    bool is_refused; /* as by a container's filter of system calls */
};

/* As sendmsg() on a non-blocking socket, which it falls back on. It lowers the message's `*bytes`
 * to what it tries to send, so a smaller result means that the socket is full or broken. */
ssize_t splicer_send(struct splicer *splicer, int fd, const struct msghdr *message, size_t *bytes);

void splicer_close(struct splicer *splicer);
