#include "worker/apps/bert/presets/yaml/scalar.h"

#include <math.h>
#include <regex.h>
#include <stdlib.h>

#include "common/base/util.h"

#define MAX_NUMBER_LENGTH 400
#define SIXTIETHS "(:[0-5]?[0-9])"
#define EXPONENT "([eE][-+][0-9]+)?"

enum type {
    TYPE_NULL,
    TYPE_TRUE,
    TYPE_FALSE,
    TYPE_INTEGER,
    TYPE_REAL
};

static const char *const patterns[] = {
    [TYPE_NULL] = "^(~|null|Null|NULL)?$",
    [TYPE_TRUE] = "^([Yy]es|YES|[Tt]rue|TRUE|[Oo]n|ON)$",
    [TYPE_FALSE] = "^([Nn]o|NO|[Ff]alse|FALSE|[Oo]ff|OFF)$",
    [TYPE_INTEGER] = "^[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*" SIXTIETHS "*)$",
    [TYPE_REAL] = "^([-+]?[0-9][0-9_]*(\\.[0-9_]*" EXPONENT "|" SIXTIETHS "+\\.[0-9_]*)|"
                  "\\.[0-9][0-9_]*" EXPONENT ")$",
};

static bool is(enum type type, const char *text)
{
    static regex_t compiled[COUNT_OF(patterns)];
    static bool ready[COUNT_OF(patterns)];
    if (!ready[type])
        ready[type] = regcomp(&compiled[type], patterns[type], REG_EXTENDED | REG_NOSUB) == 0;
    return ready[type] && strlen(text) <= MAX_NUMBER_LENGTH &&
           regexec(&compiled[type], text, 0, NULL, 0) == 0;
}

/* Colons separate places in base 60. A long double holds any integer of 64 bits. */
static long double number_of(const char *text, bool is_real)
{
    char digits[MAX_NUMBER_LENGTH + 1] = "", *end = digits;
    for (const char *at = text + strspn(text, "+-"); *at; at++)
        if (*at != '_')
            *end++ = *at;
    int base = starts_with(digits, "0b") ? 2 : 0; /* which is also the length of that prefix */
    long double value =
        is_real ? strtod(digits, &end) : (long double)strtoull(digits + base, &end, base);
    while (*end == ':')
        value = value * 60 + strtod(end + 1, &end);
    return text[0] == '-' ? -value : value;
}

json_t *scalar_resolve(const char *text)
{
    if (is(TYPE_NULL, text))
        return json_null();
    if (is(TYPE_TRUE, text) || is(TYPE_FALSE, text))
        return json_boolean(is(TYPE_TRUE, text));
    if (is(TYPE_INTEGER, text) && fabsl(number_of(text, false)) <= INT64_MAX)
        return json_integer((json_int_t)number_of(text, false));
    if (is(TYPE_REAL, text) && isfinite((double)number_of(text, true)))
        return json_real((double)number_of(text, true));
    return json_string(text);
}
