#include "common/base/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/printable.h"

static void compose(struct error *error, const char *format, va_list arguments, const char *joint,
                    const char *tail)
{
    /* The arguments may point into the message that is being replaced. */
    char text[sizeof error->message];
    vsnprintf(text, sizeof text, format, arguments);
    strncat(text, joint, sizeof text - 1 - strlen(text));
    strncat(text, tail, sizeof text - 1 - strlen(text));
    make_lines_printable(text);
    memcpy(error->message, text, strlen(text) + 1);
}

void error_set(struct error *error, enum status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(error, format, arguments, "", "");
    va_end(arguments);
    error->status = status;
    error->link_fault = (struct link_fault){0};
    error->group = 0;
}

void error_set_errno(struct error *error, const char *format, ...)
{
    char buffer[128];
    const char *cause = strerror_r(errno, buffer, sizeof buffer);
    va_list arguments;
    va_start(arguments, format);
    compose(error, format, arguments, ": ", cause);
    va_end(arguments);
    error->status = STATUS_SYSTEM;
    error->link_fault = (struct link_fault){0};
    error->group = 0;
}

void error_prefix(struct error *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(error, format, arguments, "", error->message);
    va_end(arguments);
}
