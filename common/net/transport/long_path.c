#include "common/net/transport/long_path.h"

#include <limits.h>
#include <linux/tcp.h>
#include <math.h>
#include <netinet/in.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/net/socket.h"

/* In a round trip. The votes' window is so small that spreading it would only delay them. */
#define LEAST_PACED_BYTES (256 * KIB)

/* Every ten seconds, BBR all but stops for 200 ms and a round trip, to time the path with empty
 * queues. One such connection holds up its whole lane, on every machine. The window keeps the
 * queues short as it is, so BBR is restarted before that time comes. */
static const double period = 8;

/* A path that drops more is congested, and would suffer from the haste with which BBR starts. Each
 * period's packets count for less than the next one's. */
static const double most_resent_part = 0.002, decay = 0.7;

/* CUBIC takes seconds to regain its rate after a loss, or after a pause between steps. */
void long_path_choose_congestion(int fd)
{
    socket_try_congestion(fd, "bbr");
}

/* An operation starts with a whole window. If every worker sent its part as fast as it could, a
 * switch would have no room for it all, and each operation would begin with a loss. */
static void spread_window(const struct long_path *path)
{
    double rate = (double)path->window_bytes / fmax(socket_round_trip(path->fd), 1e-6);
    setsockopt(path->fd, SOL_SOCKET, SO_MAX_PACING_RATE, &(int){(int)fmin(rate, INT_MAX)},
               sizeof(int));
}

static bool is_congested(struct long_path *path)
{
    struct tcp_info info = {0};
    getsockopt(path->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    path->lately_sent = decay * path->lately_sent + (info.tcpi_data_segs_out - path->sent_count);
    path->lately_resent =
        decay * path->lately_resent + (info.tcpi_total_retrans - path->resent_count);
    path->sent_count = info.tcpi_data_segs_out;
    path->resent_count = info.tcpi_total_retrans;
    return path->lately_resent > most_resent_part * path->lately_sent;
}

/* The kernel ignores a change to the one in use. The congestion window stays as it is. */
static void restart_bbr(int fd)
{
    char name[32] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1});
    if (strcmp(name, "bbr") == 0 && socket_try_congestion(fd, "reno"))
        socket_try_congestion(fd, "bbr");
}

struct long_path long_path_make(int fd, uint64_t window_bytes)
{
    struct long_path path = {fd, max_u64(window_bytes, LEAST_PACED_BYTES),
                             .tended_at = clock_now()};
    spread_window(&path);
    return path;
}

/* The first round trips may have been timed behind a queue. */
void long_path_tend(struct long_path *path)
{
    if (path->window_bytes == 0 || clock_now() < path->tended_at + period)
        return;
    path->tended_at = clock_now();
    spread_window(path);
    if (!is_congested(path))
        restart_bbr(path->fd);
}
