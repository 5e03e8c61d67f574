#include "common/settings/environment.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

const char *environment_value(const char *entry, const char *name)
{
    size_t length = strlen(name);
    return strncmp(entry, name, length) == 0 && entry[length] == '=' ? entry + length + 1 : NULL;
}

const char *environment_lookup(char *const *environment, const char *name)
{
    for (char *const *entry = environment; name && entry && *entry; entry++) {
        const char *value = environment_value(*entry, name);
        if (value)
            return value[0] ? value : NULL;
    }
    return NULL;
}

static void trim_value(char *entry)
{
    char *sign = strchr(entry, '=');
    if (!sign || environment_value(entry, "GRADSUM_SECRET"))
        return;
    char *value = sign + 1;
    const char *start = value + strspn(value, " \t\n\v\f\r");
    size_t length = strlen(start);
    while (length > 0 && isspace((unsigned char)start[length - 1]))
        length--;
    memmove(value, start, length);
    value[length] = '\0';
}

char **environment_trim(char *const *environment)
{
    size_t count = 0, bytes = 0;
    for (; environment && environment[count]; count++)
        bytes += strlen(environment[count]) + 1;
    char **copy = calloc(1, (count + 1) * sizeof *copy + bytes);
    if (!copy)
        return NULL;
    char *text = (char *)(copy + count + 1);
    for (size_t i = 0; i < count; i++) {
        copy[i] = text;
        text = stpcpy(text, environment[i]) + 1;
        trim_value(copy[i]);
    }
    return copy;
}
