/* Files that list machines for ssh: one HOST or USER@HOST on each line, and comments after '#'. */
#pragma once

#include "common/base/status.h"

struct hosts {
    char **names;
    int count;
};

/* Reads the file's hosts, of which there may be `most`. They last until the process ends. */
enum status hostfile_read(const char *path, int most, struct hosts *hosts, struct error *error);
