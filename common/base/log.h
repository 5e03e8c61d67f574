/* Lines on stderr. Any thread may log; each line is one write, so processes do not interleave. */
#pragma once

#include <stdbool.h>

#include "common/base/util.h"

enum log_level {
    LOG_TRACE,
    LOG_DEBUG,
    LOG_INFO,
    LOG_WARNING,
    LOG_ERROR,
    LOG_FATAL,
};

/* Until this is called, the level is LOG_WARNING and lines carry no time. */
void log_configure(enum log_level level, bool show_time);

PRINTF_LIKE(2) void log_line(enum log_level level, const char *format, ...);

#define log_debug(...) log_line(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_line(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_ERROR, __VA_ARGS__)
