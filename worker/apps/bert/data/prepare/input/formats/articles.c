/* This is not XML, though it looks so: titles are written without escapes. */
#include "worker/apps/bert/data/prepare/input/formats/articles.h"

#include <stdlib.h>

/* Those of Python's html.escape(quote=False), through which WikiExtractor puts the text. */
static const struct {
    const char *written;
    char meant;
} escapes[] = {{"&amp;", '&'}, {"&lt;", '<'}, {"&gt;", '>'}};

/* Whether the line is one tag and nothing more, so that no text goes with it. */
static bool is_tag(const struct line *line, const char *start)
{
    if (!starts_with(line->text, start) || strstr(line->text + 1, "</doc>"))
        return false;
    const char *end = strrchr(line->text, '>');
    return end && end + 1 + strspn(end + 1, " \t") == line->text + line->length;
}

bool articles_start(const struct line *line)
{
    return is_tag(line, "<doc ") || is_tag(line, "<doc>");
}

static size_t unescape(const struct line *line, char *text)
{
    size_t length = 0;
    for (size_t at = 0; at < line->length; at++) {
        char next = line->text[at];
        for (size_t i = 0; line->text[at] == '&' && i < COUNT_OF(escapes); i++) {
            if (starts_with(line->text + at, escapes[i].written)) {
                next = escapes[i].meant;
                at += strlen(escapes[i].written) - 1;
            }
        }
        text[length++] = next;
    }
    text[length] = '\0';
    return length;
}

enum status articles_visit(const struct line *line, line_visitor visit, void *user,
                           struct error *error)
{
    if (articles_start(line) || is_tag(line, "</doc>"))
        return visit(user, &(struct line){.text = ""}, error);
    if (!memchr(line->text, '&', line->length))
        return line->length > 0 ? visit(user, line, error) : STATUS_OK;
    char *text = malloc(line->length + 1);
    if (!text)
        return FAIL_MEMORY(error, "a line");
    enum status status = visit(user, &(struct line){text, .length = unescape(line, text)}, error);
    free(text);
    return status;
}
