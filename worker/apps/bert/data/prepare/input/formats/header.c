/* Prose has spaces after its commas. */
#include "worker/apps/bert/data/prepare/input/formats/header.h"

#include <ctype.h>
#include <stdint.h>
#include <string.h>

#define NO_DELIMITER 0xfe

unsigned char header_delimiter(const char *line)
{
    size_t counts[UINT8_MAX + 1] = {0};
    for (const char *at = line; *at && *at != '\r'; at++)
        counts[(uint8_t)*at]++;
    unsigned char best = NO_DELIMITER;
    for (const char *each = "\t,;|"; *each; each++)
        if (counts[(uint8_t)*each] > counts[best])
            best = (uint8_t)*each;
    return best;
}

/* A title such as "Text" is no header. */
bool header_has_column(const char *line, const char *field)
{
    const char ends[] = {(char)header_delimiter(line), '\r', '\0'};
    bool found = false, has_others = false;
    for (const char *at = line; *at && *at != '\r'; at += *at == ends[0]) {
        const char *name = at + (*at == '"');
        size_t length = strcspn(name, ends);
        at = name + length;
        if (*name == ' ')
            return false;
        while (length > 0 && strchr("\" ", name[length - 1]))
            length--;
        bool is_field = length == strlen(field) && strncasecmp(name, field, length) == 0;
        found |= is_field;
        has_others |= !is_field;
    }
    return (found && has_others) || strcmp(line, field) == 0;
}

/* Few names have a space. */
int header_of_words(const char *line)
{
    char delimiter = (char)header_delimiter(line);
    size_t names = 0, spaces = 0;
    for (const char *at = line; *at; at++) {
        if (*at == delimiter ? at[1] == ' ' : !isalnum((uint8_t)*at) && !strchr("_-.: \"", *at))
            return 0;
        names += *at == delimiter && (isalpha((uint8_t)at[1]) || at[1] == '"');
        spaces += *at == ' ';
    }
    return names > spaces ? delimiter : 0;
}

bool header_is_followed_by(int delimiter, const char *line)
{
    for (const char *at = line; (at = strchr(at, delimiter)); at++)
        if (at[1] && at[1] != ' ' && !(at[1] == '"' && at[2] == ' '))
            return true;
    return line[0] == '"' && !strchr(line + 1, '"');
}
