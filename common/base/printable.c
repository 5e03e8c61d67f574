#include "common/base/printable.h"

#include <stdbool.h>

#include "common/base/util.h"

/* 0 unless a well-formed character that is not a control starts here. */
static size_t printable_length(const unsigned char *bytes)
{
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    if (bytes[0] < 0xc0 || bytes[0] > 0xf4)
        return bytes[0] >= ' ' && bytes[0] <= '~';
    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    uint32_t code = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= least[length] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

static void replace_unprintable(char *text, char spared)
{
    while (*text) {
        size_t length = printable_length((const unsigned char *)text);
        if (length == 0 && *text != spared)
            *text = '?';
        text += max_u64(length, 1);
    }
}

void make_printable(char *text)
{
    replace_unprintable(text, '\0');
}

void make_lines_printable(char *text)
{
    replace_unprintable(text, '\n');
}
