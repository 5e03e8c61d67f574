#include "deploy/cli/ssh/hostfile.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/parse.h"
#include "common/net/socket.h"
#include "common/settings/settings.h"

enum {
    SSH_PORT = 22,
    FIRST_USER_PORT = 1024,
};

static char *strip(char *line)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    if (starts_with(line, byte_order_mark))
        line += strlen(byte_order_mark);
    line += strspn(line, " \t");
    size_t length = strcspn(line, "#");
    while (length > 0 && isspace((unsigned char)line[length - 1]))
        length--;
    line[length] = '\0';
    return line;
}

const char *host_name(const struct host *host)
{
    const char *user_end = strrchr(host->login, '@');
    return user_end ? user_end + 1 : host->login;
}

/* ssh would take a leading dash for an option. */
static bool is_name(const char *name, const char *marks)
{
    for (const char *at = name; *at; at++) {
        if (!isalnum((unsigned char)*at) && !strchr(marks, *at))
            return false;
    }
    return name[0] && name[0] != '-';
}

/* A line's parts, within its text. */
struct entry {
    const char *user, *name;
    int port, slots;
};

static enum status read_count(const char *what, const char *text, int *count, struct error *error)
{
    int64_t number = 0;
    if (!parse_integer(text, &number) || number < 1 || number > UINT16_MAX)
        return FAIL(error, STATUS_ARGUMENT, "%s takes a number from 1 to %d, not '%.40s'", what,
                    UINT16_MAX, text);
    if (*count && *count != number)
        return FAIL(error, STATUS_ARGUMENT, "%s is given as both %d and %d", what, *count,
                    (int)number);
    *count = (int)number;
    return STATUS_OK;
}

/* HOST:N gives MPICH and Horovod a number of processes, and BytePS a port. */
static enum status read_suffix(const char *text, struct entry *entry, struct error *error)
{
    int number = 0;
    TRY(read_count("HOST:N", text, &number, error));
    if (number == SSH_PORT || number >= FIRST_USER_PORT)
        entry->port = number;
    else if (number <= MAX_LOCAL_SIZE)
        entry->slots = number;
    else
        return FAIL(error, STATUS_ARGUMENT,
                    "the %d after the host could be a port or a number of processes; write port=%d "
                    "or slots=%d after a space",
                    number, number, number);
    return STATUS_OK;
}

/* An IPv6 address has several colons, and stands in brackets if a number follows it. */
static enum status read_login(char *word, struct entry *entry, struct error *error)
{
    char *user_end = strrchr(word, '@'), *name = user_end ? user_end + 1 : word;
    char *colon = strrchr(name, ':');
    bool has_suffix = colon && (colon == strchr(name, ':') || colon[-1] == ']');
    if (has_suffix)
        *colon = '\0';
    size_t length = strlen(name);
    if (length > 2 && name[0] == '[' && name[length - 1] == ']') {
        name[length - 1] = '\0';
        name++;
    }
    if (user_end)
        *user_end = '\0';
    *entry = (struct entry){.user = user_end ? word : NULL, .name = name};
    if (!is_name(name, "._-:%") ||
        (strchr(name, ':') && !strchr(name, '%') && !address_is_numeric(name)))
        return FAIL(error, STATUS_ARGUMENT, "'%.80s' is not one host's name or address", name);
    return has_suffix ? read_suffix(colon + 1, entry, error) : STATUS_OK;
}

static bool is_among(const char *key, const char *const *keys)
{
    return parse_choice(key, keys, &(int){0});
}

static enum status read_key(const char *key, const char *value, struct entry *entry,
                            struct error *error)
{
    static const char *const slots[] = {"slots", "count", "cpu", NULL};
    static const char *const user[] = {"user", "username", NULL};
    /* How far Open MPI may go beyond the slots, and how MPICH pins processes. */
    static const char *const ignored[] = {"max_slots", "max-slots", "slots_max",
                                          "slots-max", "binding",   NULL};
    if (value && is_among(key, slots))
        return read_count(key, value, &entry->slots, error);
    if (value && strcasecmp(key, "port") == 0)
        return read_count(key, value, &entry->port, error);
    if (value && is_among(key, user))
        entry->user = value;
    else if (!value || !is_among(key, ignored))
        return FAIL(error, STATUS_ARGUMENT,
                    "'%.80s' follows the host, where only slots=N, port=N and user=NAME may", key);
    return STATUS_OK;
}

static enum status read_host(char *line, struct host *host, struct error *error)
{
    struct entry entry;
    char *rest = line;
    TRY(read_login(strsep(&rest, " \t"), &entry, error));
    for (const char *key; rest && (key = strtok_r(NULL, " \t=", &rest));)
        TRY(read_key(key, strtok_r(NULL, " \t=", &rest), &entry, error));
    if (entry.user && !is_name(entry.user, "._-@"))
        return FAIL(error, STATUS_ARGUMENT, "'%.80s' is not a user's name", entry.user);
    *host = (struct host){.port = entry.port, .slots = entry.slots};
    if ((size_t)snprintf(host->login, sizeof host->login, "%s%s%s", entry.user ? entry.user : "",
                         entry.user ? "@" : "", entry.name) >= sizeof host->login)
        return FAIL(error, STATUS_ARGUMENT, "the host's name is too long");
    return STATUS_OK;
}

static enum status add_line(char *line, int most, struct hosts *hosts, struct error *error)
{
    line = strip(line);
    if (!line[0])
        return STATUS_OK;
    if (hosts->count == most)
        return FAIL(error, STATUS_ARGUMENT, "the file lists more than %d hosts", most);
    struct host *items = realloc(hosts->items, ((size_t)hosts->count + 1) * sizeof *items);
    if (!items)
        return FAIL_MEMORY(error, "the hosts");
    hosts->items = items;
    TRY(read_host(line, &items[hosts->count], error));
    hosts->count++;
    return STATUS_OK;
}

/* Takes the first line off `*text`, which becomes NULL after the last. A line ends with LF, CR LF
 * or CR. */
static char *take_line(char **text)
{
    char *end = strpbrk(*text, "\r\n");
    if (end && starts_with(end, "\r\n"))
        *end = ' ';
    return strsep(text, "\r\n");
}

static enum status add_lines(const char *path, char *text, size_t length, int most,
                             struct hosts *hosts, struct error *error)
{
    if (strlen(text) != length)
        return FAIL(error, STATUS_ARGUMENT, "%s is not plain text; save it as UTF-8", path);
    enum status status = STATUS_OK;
    for (int number = 1; !status && text; number++) {
        status = add_line(take_line(&text), most, hosts, error);
        if (status)
            error_prefix(error, "%s, line %d: ", path, number);
    }
    return status;
}

enum status hostfile_read(const char *path, int most, struct hosts *hosts, struct error *error)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return FAIL_ERRNO(error, "cannot read the host file %s", path);
    char *text = NULL;
    size_t room = 0;
    ssize_t length = getdelim(&text, &room, '\0', file);
    enum status status =
        length > 0 ? add_lines(path, text, (size_t)length, most, hosts, error) : STATUS_OK;
    if (!status && ferror(file))
        status = FAIL_ERRNO(error, "cannot read the host file %s", path);
    free(text);
    fclose(file);
    return status;
}
