/* `relay TAP TAP SECONDS [FILE]` passes Ethernet packets between two TAP devices, each SECONDS
 * late, so that TCP sees a real round trip. It appends every packet to FILE. After SIGUSR1, it
 * flips one bit in the next large packet. It prints a line once it is ready. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <malloc.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/fifo.h"
#include "common/base/util.h"

enum {
    MOST_PACKET_BYTES = 66 << 10, /* with offloading, which spares the relay most of its work */
    LARGE_PACKET_BYTES = 4000,
    READS_PER_TURN = 16,
};

struct packet {
    double due;
    char *bytes;
    size_t size;
};

static volatile sig_atomic_t is_to_alter;

static void ask_to_alter(int number)
{
    (void)number;
    is_to_alter = 1;
}

/* The sender leaves its checksums undone, so the receiver checks none. */
static int open_tap(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0 ||
        ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6) != 0)
        err(1, "cannot open %s", name);
    return fd;
}

static bool take_packet(int tap, struct fifo *queue, double delay, int capture)
{
    static char *spare;
    spare = spare ? spare : malloc(MOST_PACKET_BYTES);
    ssize_t size = spare ? read(tap, spare, MOST_PACKET_BYTES) : -1;
    if (size < 0 && errno == EAGAIN)
        return false;
    struct packet *packet = size > 0 ? fifo_push(queue) : NULL;
    if (!packet || (capture >= 0 && write(capture, spare, (size_t)size) != size))
        err(1, "cannot take a packet");
    if (is_to_alter && size >= LARGE_PACKET_BYTES) {
        spare[size - LARGE_PACKET_BYTES / 2] ^= 0x40;
        is_to_alter = 0;
    }
    *packet = (struct packet){clock_now() + delay, spare, (size_t)size};
    spare = NULL;
    return true;
}

/* Returns when the next one is due. */
static double pass_on(struct fifo *queue, int tap)
{
    for (struct packet *packet; (packet = fifo_front(queue)); fifo_pop(queue)) {
        if (packet->due > clock_now())
            return packet->due;
        if (write(tap, packet->bytes, packet->size) < 0)
            warn("dropped a packet");
        free(packet->bytes);
    }
    return INFINITY;
}

int main(int argc, char **argv)
{
    if (argc < 4)
        errx(2, "usage: relay TAP TAP SECONDS [FILE]");
    struct pollfd taps[] = {{open_tap(argv[1]), POLLIN, 0}, {open_tap(argv[2]), POLLIN, 0}};
    struct fifo queues[] = {FIFO_OF(struct packet), FIFO_OF(struct packet)};
    double delay = strtod(argv[3], NULL);
    int capture = argc > 4 ? open(argv[4], O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600) : -1;
    if (argc > 4 && capture < 0)
        err(1, "cannot open %s", argv[4]);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
    setpriority(PRIO_PROCESS, 0, PRIO_MIN); /* a path gets no longer when the CPUs are busy */
    signal(SIGUSR1, ask_to_alter);
    puts("ready");
    fflush(stdout);
    for (;;) {
        double due = fmin(pass_on(&queues[0], taps[1].fd), pass_on(&queues[1], taps[0].fd));
        struct timespec wait = clock_timespec(fmin(fmax(due - clock_now(), 0), 1));
        ppoll(taps, COUNT_OF(taps), &wait, NULL);
        for (size_t i = 0; i < COUNT_OF(taps); i++) {
            for (int turn = 0; taps[i].revents && turn < READS_PER_TURN; turn++)
                taps[i].revents = take_packet(taps[i].fd, &queues[i], delay, capture);
        }
    }
}
