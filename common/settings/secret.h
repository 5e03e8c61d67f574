/* A job's secret as users give it. White space around it and a byte order mark do not count, so a
 * file and a variable with the same text agree. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"

enum {
    MAX_SECRET_BYTES = 1024
};

struct secret {
    size_t size; /* 0 for none */
    uint8_t bytes[MAX_SECRET_BYTES];
};

/* False if it is blank or too long. */
bool secret_parse(const char *text, size_t size, struct secret *secret);

/* The file may hold any bytes. An error's words follow the file's name. */
enum status secret_read(const char *path, struct secret *secret, struct error *error);
