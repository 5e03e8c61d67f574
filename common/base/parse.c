#include "common/base/parse.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool parse_integer(const char *text, int64_t *value)
{
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return errno == 0 && end != text && *end == '\0';
}

bool parse_number(const char *text, double *value)
{
    char *end = NULL;
    *value = strtod(text, &end);
    return end != text && *end == '\0' && isfinite(*value);
}

bool parse_size(const char *text, uint64_t *bytes)
{
    static const char units[] = "KMG";
    if (!isdigit((unsigned char)text[0]))
        return false;

    char *end = NULL;
    errno = 0;
    *bytes = strtoull(text, &end, 10);
    if (errno != 0 || *end == '\0')
        return errno == 0;

    const char *unit = strchr(units, toupper((unsigned char)*end));
    const char *rest = end + 1;
    if (!unit || (*rest && strcasecmp(rest, "B") != 0 && strcasecmp(rest, "iB") != 0))
        return false;
    return !__builtin_mul_overflow(*bytes, (uint64_t)1 << (10 * (unit - units + 1)), bytes);
}

bool parse_choice(const char *text, const char *const *choices, int *index)
{
    for (int i = 0; choices[i]; i++) {
        if (strcasecmp(text, choices[i]) == 0) {
            *index = i;
            return true;
        }
    }
    return false;
}

bool parse_flag(const char *text, bool *value)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on", NULL};
    int index = 0;
    bool known = parse_choice(text, words, &index);
    *value = index % 2;
    return known;
}
