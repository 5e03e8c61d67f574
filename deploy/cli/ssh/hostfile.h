/* Files that list machines for ssh, in the forms of Open MPI, Horovod, DeepSpeed, MPICH and BytePS:
 * a line is [USER@]HOST[:N] [KEY=VALUE...], and comments follow '#'. */
#pragma once

#include "common/base/status.h"

struct host {
    char login[320]; /* HOST or USER@HOST, as ssh takes it */
    int port;        /* ssh's, or 0 */
    int slots;       /* processes, or 0 */
};

struct hosts {
    struct host *items;
    int count;
};

/* Reads the file's hosts, of which there may be `most`. They last until the process ends. */
enum status hostfile_read(const char *path, int most, struct hosts *hosts, struct error *error);

/* The login without its user. */
const char *host_name(const struct host *host);
