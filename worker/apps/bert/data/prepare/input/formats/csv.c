#include "worker/apps/bert/data/prepare/input/formats/csv.h"

#include <inttypes.h>
#include <strings.h>

#include "worker/apps/bert/data/prepare/input/formats/format.h"
#include "worker/apps/bert/data/prepare/input/formats/header.h"
#include "worker/apps/bert/text/array.h"

/* UTF-8 never has this byte. */
#define NO_QUOTE 0xff

static int is_line_feed(unsigned char byte)
{
    return byte == '\n';
}

static void start(struct csv *csv, const struct line *header)
{
    csv_init(&csv->parser, CSV_STRICT | CSV_APPEND_NULL | CSV_REPALL_NL);
    csv_set_blk_size(&csv->parser, MIB);
    csv_set_delim(&csv->parser, header_delimiter(header->text));
    /* Python leaves a CR within a field unquoted. It ends rows only if it ends the header. */
    if (!strchr(header->text, '\r'))
        csv_set_term_func(&csv->parser, is_line_feed);
}

#define ROW_FAIL(csv, ...)                                                                 \
    (error_set((csv)->error, STATUS_ARGUMENT, __VA_ARGS__),                                \
     error_prefix((csv)->error, "%s, line %" PRIu64 ": ", (csv)->name, (csv)->first_line), \
     (csv)->status = STATUS_ARGUMENT)

static void take_name(struct csv *csv, const char *name)
{
    size_t used = strlen(csv->names);
    snprintf(csv->names + used, sizeof csv->names - used, "%s\"%s\"", used ? ", " : "", name);
    if (csv->wanted ? strcmp(name, csv->field) == 0 : strcasecmp(name, csv->field) == 0)
        csv->wanted = csv->columns;
}

static void end_field(void *text, size_t length, void *user)
{
    struct csv *csv = user;
    csv->columns++;
    if (length > 0)
        csv->filled = csv->columns;
    if (csv->width == 0) {
        take_name(csv, text);
    } else if (csv->columns == csv->wanted && !csv->status) {
        if (!ARRAY_RESERVE(csv->text, csv->text_capacity, length + 1))
            csv->status = FAIL_MEMORY(csv->error, "a row");
        else
            memcpy(csv->text, text, (csv->text_length = length) + 1);
    }
}

/* A row of another width has lost its quotes, or its end. Spreadsheets add empty cells. */
static void end_row(int terminator, void *user)
{
    struct csv *csv = user;
    size_t columns = csv->columns, filled = csv->filled;
    csv->columns = csv->filled = 0;
    csv->row_ended = terminator == '\n';
    if (csv->status || filled == 0)
        return;
    if (csv->wanted == 0)
        ROW_FAIL(
            csv,
            "no column \"%s\"; the first row of CSV or TSV names the columns, and --text-field "
            "chooses one (this row has %s); --plain-text reads a file that only looks like it",
            csv->field, csv->names);
    else if (csv->width == 0)
        csv->width = columns;
    else if (columns < csv->width || filled > csv->width)
        ROW_FAIL(csv, "the header has %zu columns, but this row %zu; is a quote missing or stray?",
                 csv->width, columns);
    else
        csv->status =
            document_visit(csv->text, csv->text_length, csv->visit, csv->user, csv->error);
}

static bool parse(struct csv *csv, const char *text, size_t length)
{
    return csv_parse(&csv->parser, text, length, end_field, end_row, csv) == length;
}

/* The row's quotes break the rules, so they are taken for text; its width will tell if that is
 * wrong. Much TSV is written with no quoting at all, so there the rest is read likewise. */
static void parse_again_unquoted(struct csv *csv)
{
    csv_fini(&csv->parser, NULL, NULL, NULL);
    csv->columns = csv->filled = 0;
    csv_set_quote(&csv->parser, NO_QUOTE);
    if (!parse(csv, csv->held, csv->held_length))
        csv->status = FAIL_MEMORY(csv->error, "a row");
    if (csv_get_delim(&csv->parser) != CSV_TAB)
        csv_set_quote(&csv->parser, CSV_QUOTE);
}

enum status csv_add(struct csv *csv, const struct line *line, struct error *error)
{
    csv->error = error;
    if (!csv->held && starts_with(line->text, "sep=") && line->length == strlen("sep=,"))
        return STATUS_OK; /* a hint to Excel */
    if (!csv->held)
        start(csv, line);
    if (csv->held_length == 0)
        csv->first_line = line->number;
    if (csv->held_length + line->length > LINE_MAX_BYTES)
        return ROW_FAIL(csv, "the row is longer than %" PRIu64 " MiB; is a quote missing?",
                        LINE_MAX_BYTES / MIB);
    if (!ARRAY_RESERVE(csv->held, csv->held_capacity, csv->held_length + line->length + 1))
        return FAIL_MEMORY(error, "a row");
    char *added = memcpy(csv->held + csv->held_length, line->text, line->length);
    added[line->length] = '\n';
    csv->held_length += line->length + 1;
    csv->row_ended = false;
    if (!parse(csv, added, line->length + 1) && !csv->status)
        parse_again_unquoted(csv);
    if (csv->row_ended)
        csv->held_length = 0;
    return csv->status;
}

enum status csv_end(struct csv *csv, struct error *error)
{
    csv->error = error;
    if (csv->held_length > 0 && csv_get_delim(&csv->parser) == CSV_TAB)
        parse_again_unquoted(csv);
    else if (csv->held_length > 0)
        ROW_FAIL(csv, "a quote is never closed; is the file cut short?");
    return csv->status;
}

void csv_close(struct csv *csv)
{
    csv_free(&csv->parser);
    free(csv->held);
    free(csv->text);
}
