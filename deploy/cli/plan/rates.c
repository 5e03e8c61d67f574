#include "deploy/cli/plan/rates.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/parse.h"
#include "common/settings/settings.h"

const char *const transport_names[] = {"tcp", "rdma", NULL};

/* 0 for a mistake. Bytes are one, since "GB/s" and "Gb/s" differ only in case. */
static uint64_t parse_rate(const char *text)
{
    static const char *const prefixes = "kmgt", *const units[] = {"bit", "bit/s", "bps", NULL};
    char *end = NULL;
    double number = strtod(text, &end);
    end += *end == ' ';
    const char *prefix = *end ? strchr(prefixes, tolower((unsigned char)*end)) : NULL;
    int unit = 0;
    double bits = prefix ? number * pow(1e3, (double)(prefix - prefixes + 1)) : 0;
    if (!(bits >= 1e3 && bits <= 1e15) || !parse_choice(end + 1, units, &unit) ||
        (end[1] == 'B' && strcmp(units[unit], "bps") == 0) || strpbrk(text, "xX"))
        return 0;
    return (uint64_t)llround(bits / 8);
}

uint64_t rate_read(const struct cli_command *command, const char *option, const char *text)
{
    uint64_t rate = parse_rate(text);
    if (rate == 0)
        cli_refuse(command, "--%s takes bits a second, such as 400mbit or 25gbit, not '%s'", option,
                   text);
    return rate;
}

/* Of "3x25gbit" or "25gbit". It returns 0 for a mistake. */
static uint64_t parse_item(const char *text, size_t length, uint64_t *repeats)
{
    char item[64];
    if (length >= sizeof item)
        return 0;
    snprintf(item, sizeof item, "%.*s", (int)length, text);
    size_t digits = strspn(item, "0123456789");
    bool has_count = item[digits] == 'x';
    *repeats = has_count ? strtoull(item, NULL, 10) : 1;
    return *repeats > 0 ? parse_rate(has_count ? item + digits + 1 : item) : 0;
}

uint32_t rates_read(const struct cli_command *command, const char *option, const char *text,
                    uint64_t *rates)
{
    for (uint32_t count = 0;; text++) {
        size_t length = strcspn(text, ",");
        uint64_t repeats = 0, rate = parse_item(text, length, &repeats);
        if (rate == 0)
            cli_refuse(command, "--%s takes a list such as 3x25gbit,10gbit, and cannot read '%.*s'",
                       option, (int)length, text);
        if (repeats > MAX_MACHINES - count)
            cli_refuse(command, "--%s lists more than %d machines", option, MAX_MACHINES);
        while (repeats--)
            rates[count++] = rate;
        text += length;
        if (!*text)
            return count;
    }
}
