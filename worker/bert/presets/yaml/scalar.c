#include "worker/bert/presets/yaml/scalar.h"

#include <errno.h>
#include <math.h>
#include <regex.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/util.h"

enum {
    MAX_NUMBER_LENGTH = 400
};

static json_t *read_null(const char *text)
{
    (void)text;
    return json_null();
}

static json_t *read_boolean(const char *text)
{
    return json_boolean(strchr("yYtT", text[0]) || text[1] == 'n' || text[1] == 'N');
}

/* Drops the sign and the underscores, and returns the sign. */
static int take_digits(const char *text, char digits[MAX_NUMBER_LENGTH + 1])
{
    for (const char *at = text + strspn(text, "+-"); *at; at++)
        if (*at != '_')
            *digits++ = *at;
    *digits = '\0';
    return text[0] == '-' ? -1 : 1;
}

/* Colons separate places in base 60. */
static json_t *read_integer(const char *text)
{
    char digits[MAX_NUMBER_LENGTH + 1], *end;
    int sign = take_digits(text, digits);
    bool binary = starts_with(digits, "0b");
    errno = 0;
    json_int_t value = binary ? strtoll(digits + 2, &end, 2) : strtoll(digits, &end, 0);
    bool fits = errno == 0;
    while (fits && *end == ':')
        fits = !__builtin_mul_overflow(value, 60, &value) &&
               !__builtin_add_overflow(value, strtoll(end + 1, &end, 10), &value);
    return fits ? json_integer(sign * value) : json_string(text);
}

static json_t *read_real(const char *text)
{
    char digits[MAX_NUMBER_LENGTH + 1], *end;
    int sign = take_digits(text, digits);
    double value = strtod(digits, &end);
    while (*end == ':')
        value = value * 60 + strtod(end + 1, &end);
    return isfinite(value) ? json_real(sign * value) : json_string(text);
}

#define SIXTIETHS "(:[0-5]?[0-9])"
#define EXPONENT "([eE][-+][0-9]+)?"

static const struct {
    const char *pattern;
    json_t *(*read)(const char *text);
} types[] = {
    {"^(~|null|Null|NULL)?$", read_null},
    {"^([Yy]es|YES|[Tt]rue|TRUE|[Oo]n|ON|[Nn]o|NO|[Ff]alse|FALSE|[Oo]ff|OFF)$", read_boolean},
    {"^[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*" SIXTIETHS "*)$", read_integer},
    {"^[-+]?[0-9][0-9_]*(\\.[0-9_]*" EXPONENT "|" SIXTIETHS "+\\.[0-9_]*)$", read_real},
    {"^\\.[0-9][0-9_]*" EXPONENT "$", read_real},
};

static bool matches(size_t type, const char *text)
{
    static regex_t compiled[COUNT_OF(types)];
    static bool ready[COUNT_OF(types)];
    if (!ready[type])
        ready[type] = regcomp(&compiled[type], types[type].pattern, REG_EXTENDED | REG_NOSUB) == 0;
    return ready[type] && regexec(&compiled[type], text, 0, NULL, 0) == 0;
}

json_t *scalar_resolve(const char *text)
{
    for (size_t i = 0; i < COUNT_OF(types) && strlen(text) <= MAX_NUMBER_LENGTH; i++)
        if (matches(i, text))
            return types[i].read(text);
    return json_string(text);
}
