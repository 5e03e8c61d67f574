/* What a TCP socket needs on a path with a long round trip: BBR, and a limit to its pace. */
#pragma once

#include <stdint.h>

/* Zeroed for a short path. */
struct long_path {
    int fd;
    uint64_t window_bytes; /* the most that the socket has on its way */
    double tended_at;
    uint32_t sent_count, resent_count; /* of packets, as the kernel had them then */
    double lately_sent, lately_resent;
};

/* Takes BBR, where the system allows it. */
void long_path_choose_congestion(int fd);

struct long_path long_path_make(int fd, uint64_t window_bytes);

/* Call it before sending. It acts once in some seconds. */
void long_path_tend(struct long_path *path);
