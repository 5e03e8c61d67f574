#include "common/launch/process.h"

#include <ctype.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/settings/environment.h"

static _Noreturn void give_up(int status, const char *verb, const char *object)
{
    log_error("cannot %s %s: %s", verb, object, strerror(errno));
    _exit(status);
}

void process_export(const char *name, const char *format, ...)
{
    char *value = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&value, format, arguments);
    va_end(arguments);
    if (length < 0 || setenv(name, value, 1) != 0)
        give_up(1, "set", name);
    free(value);
}

/* The commands that a launcher starts read these too, and PyTorch would not trim them. */
void process_trim_settings(void)
{
    static const char *const prefixes[] = {"DMLC_",
                                           "BYTEPS_",
                                           "GRADSUM_",
                                           "PS_",
                                           "MASTER_",
                                           "NVIDIA_VISIBLE_DEVICES=",
                                           "CUDA_VISIBLE_DEVICES="};
    static char **trimmed; /* putenv() keeps its strings */
    if (!(trimmed = environment_trim(environ)))
        give_up(1, "copy", "the environment");
    for (char **entry = trimmed; *entry; entry++) {
        for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
            if (starts_with(*entry, prefixes[i]))
                putenv(*entry);
        }
    }
}

void process_export_random(const char *name)
{
    uint8_t bits[32];
    char text[2 * sizeof bits + 1];
    if (getrandom(bits, sizeof bits, 0) != sizeof bits)
        give_up(1, "get random bytes for", name);
    for (size_t i = 0; i < sizeof bits; i++)
        snprintf(text + 2 * i, 3, "%02x", bits[i]);
    process_export(name, "%s", text);
}

int process_reserve_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    const int on = 1;
    int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (holder < 0 || setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        bind(holder, (struct sockaddr *)&address, size) != 0 ||
        getsockname(holder, (struct sockaddr *)&address, &size) != 0)
        give_up(1, "reserve", "a port on 127.0.0.1");
    return ntohs(address.sin_port);
}

static bool is_shell_line(char *const *words)
{
    return !words[1] && strpbrk(words[0], " \t\n|&;<>()$`\\\"'*?[~=") &&
           access(words[0], X_OK) != 0;
}

static bool is_assignment(const char *word)
{
    size_t length = 0;
    while (isalpha((unsigned char)word[length]) || word[length] == '_' ||
           (length > 0 && isdigit((unsigned char)word[length])))
        length++;
    return length > 0 && word[length] == '=';
}

void process_exec(char *const *words)
{
    for (; words[1] && is_assignment(words[0]); words++)
        putenv(words[0]);
    if (is_shell_line(words))
        execl("/bin/sh", "sh", "-c", words[0], (char *)NULL);
    else
        execvp(words[0], words);
    give_up(errno == ENOENT ? 127 : 126, "run", words[0]);
}
