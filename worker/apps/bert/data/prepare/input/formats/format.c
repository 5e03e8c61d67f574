#include "worker/apps/bert/data/prepare/input/formats/format.h"

#include <fnmatch.h>
#include <jansson.h>
#include <stdio.h>

#include "worker/apps/bert/data/prepare/input/formats/articles.h"
#include "worker/apps/bert/data/prepare/input/formats/header.h"

#define PACKED "?(.gz|.zst|.zstd|.xz|.bz2)"

/* An array, or an object on many lines, is not JSON Lines, but is best refused as such. */
#define JSON_START "@(?([[]*([ \t])){*([ \t])?(\"*)|[[]*([ \t]))"

/* Files that are valid text, but not prose. Only a file's start counts, since prose from the web
 * has markup here and there. */
static const struct {
    const char *first_line, *name, *what;
} others[] = {
    {"version https://git-lfs.*", "", "a Git LFS pointer; fetch the data with 'git lfs pull'"},
    {"<mediawiki*", "", "a MediaWiki dump; extract its text with WikiExtractor"},
    {"<@(\\?xml |!doctype |@(doc|html|svg)[ >])*", "*.@(htm|html|xml)" PACKED,
     "markup; extract its text"},
    {"@(%PDF-|%!PS|{\\\\rtf)*", "", "a PDF, PostScript or RTF document; extract its text"},
    {"WARC/[01].*", "", "a web archive; extract its text"},
    {"{'*': *", "", "Python's dictionaries, as print() shows them; write them with json.dumps()"},
    {"#!/*", "*.@(py|sh|ipynb|yaml|yml|toml)", "a program or its settings; leave it out"},
};

static bool matches(const char *pattern, const char *text)
{
    return fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool is_array_with_text(const struct line *line)
{
    json_t *array = line->text[0] == '[' ? json_loads(line->text, 0, NULL) : NULL;
    json_decref(array);
    return array && strchr(line->text, '"');
}

/* A sentence may start with anything, but has no attributes or keys, nor one tag after another. */
static enum status refuse_if_other(const char *name, const struct line *first, const char *start,
                                   struct error *error)
{
    size_t length = first->length;
    while (length > 1 && strchr(" \t", first->text[length - 1]))
        length--;
    bool is_sentence = strchr(".!?", first->text[length - 1]) && !matches("*@(=\"|><|': )*", start);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if ((!is_sentence && matches(others[i].first_line, start)) || matches(others[i].name, name))
            return FAIL(error, STATUS_ARGUMENT, "%s is %s (--plain-text reads it as it is)", name,
                        others[i].what);
    return STATUS_OK;
}

enum status format_detect(const char *name, const struct line *first,
                          const struct prepare_options *options, enum format *format,
                          struct error *error)
{
    char start[64];
    snprintf(start, sizeof start, "%s", first->text + strspn(first->text, " \t"));
    *format = FORMAT_PLAIN;
    if (options->plain_text)
        return STATUS_OK;
    if (articles_start(first)) {
        *format = FORMAT_ARTICLES;
        return STATUS_OK;
    }
    TRY(refuse_if_other(name, first, start, error));
    if (matches(JSON_START, start) || matches("*.@(json|jsonl|ndjson)" PACKED, name) ||
        is_array_with_text(first))
        *format = FORMAT_JSON;
    else if (options->field || matches("*.[ct]sv" PACKED, name) ||
             header_has_column(first->text, prepare_field(options)))
        *format = FORMAT_CSV;
    return STATUS_OK;
}

enum status document_visit(const char *text, size_t size, line_visitor visit, void *user,
                           struct error *error)
{
    for (size_t at = 0; at < size;) {
        const char *stop = memchr(text + at, '\n', size - at);
        struct line line = {text + at, .length = (stop ? (size_t)(stop - text) : size) - at};
        if (line.length > 0)
            TRY(visit(user, &line, error));
        at += line.length + 1;
    }
    return visit(user, &(struct line){.text = ""}, error);
}
