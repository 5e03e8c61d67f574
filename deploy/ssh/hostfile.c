#include "deploy/ssh/hostfile.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* A single colon brings a port to BytePS and a number of processes to MPICH, so it is refused. And
 * ssh would take a leading dash for an option. */
static bool is_host(const char *name)
{
    for (const char *at = name; *at; at++) {
        if (!isalnum((unsigned char)*at) && !strchr("._-@:%", *at))
            return false;
    }
    const char *colon = strchr(name, ':');
    return name[0] != '-' && (!colon || strchr(colon + 1, ':'));
}

static enum status add_line(char *line, struct hosts *hosts, struct error *error)
{
    char *name = strip(line);
    for (char *at = name; *at; at++) {
        if (iscntrl((unsigned char)*at) && *at != '\t')
            *at = '?'; /* it would garble the message */
    }
    if (!name[0])
        return STATUS_OK;
    if (!is_host(name))
        return FAIL(error, STATUS_ARGUMENT,
                    "'%.80s' is not one HOST or USER@HOST; give processes with --procs, and a port "
                    "in ssh's configuration or --ssh",
                    name);
    char **names = realloc(hosts->names, ((size_t)hosts->count + 1) * sizeof *names);
    if (names)
        hosts->names = names;
    if (!names || !(names[hosts->count] = strdup(name)))
        return FAIL_MEMORY(error, "the hosts");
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

static enum status add_lines(const char *path, char *text, size_t length, struct hosts *hosts,
                             struct error *error)
{
    if (strlen(text) != length)
        return FAIL(error, STATUS_ARGUMENT, "%s is not plain text; save it as UTF-8", path);
    enum status status = STATUS_OK;
    for (int number = 1; !status && text; number++) {
        status = add_line(take_line(&text), hosts, error);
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
        length > 0 ? add_lines(path, text, (size_t)length, hosts, error) : STATUS_OK;
    if (!status && ferror(file))
        status = FAIL_ERRNO(error, "cannot read the host file %s", path);
    if (!status && hosts->count > most)
        status = FAIL(error, STATUS_ARGUMENT, "%s lists more than %d hosts", path, most);
    free(text);
    fclose(file);
    return status;
}
