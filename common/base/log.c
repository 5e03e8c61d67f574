#include "common/base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "common/base/printable.h"

static atomic_int threshold = LOG_WARNING;
static atomic_bool with_time;

void log_configure(enum log_level level, bool show_time)
{
    threshold = level;
    with_time = show_time;
}

void log_line(enum log_level level, const char *format, ...)
{
    if ((int)level < threshold)
        return;

    char stamp[16] = "";
    time_t now = time(NULL);
    struct tm local;
    if (with_time && localtime_r(&now, &local))
        strftime(stamp, sizeof stamp, "[%T] ", &local);

    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    make_lines_printable(text);
    fprintf(stderr, "%sgradsum: %s\n", stamp, text);
}
