#include "worker/apps/bert/data/prepare/input/formats/reader.h"

#include <inttypes.h>

#include "worker/apps/bert/data/prepare/input/formats/header.h"
#include "worker/apps/bert/data/prepare/input/formats/records.h"

#define CHECKED_BYTES (32 * KIB)
#define CHECKED_PROSE_LINES 5

struct input_reader input_reader_make(const struct inputs *inputs,
                                      const struct prepare_options *options, line_visitor visit,
                                      void *user)
{
    return (struct input_reader){options, visit, user,
                                 .tables = {inputs, .field = prepare_field(options)}};
}

void input_reader_free(struct input_reader *reader)
{
    tables_close(&reader->tables);
}

/* What began as prose may be a table after all: one with a title above its header, or one whose
 * header lacks the text's column, which shows when a row follows. */
static enum status check_prose(struct input_reader *reader, const struct line *line,
                               struct error *error)
{
    const char *field = prepare_field(reader->options), *text = line->text;
    if (reader->delimiter && header_is_followed_by(reader->delimiter, text))
        return FAIL(error, STATUS_ARGUMENT,
                    "%s starts like CSV or TSV, but has no column \"%s\"; choose another with "
                    "--text-field, or give --plain-text",
                    reader->name, field);
    if (header_has_column(text, field) && strcmp(text, field) != 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s, line %" PRIu64 ": this is like the header of CSV or TSV; remove the lines "
                    "above it, or give --plain-text",
                    reader->name, line->number);
    reader->delimiter = reader->prose_lines++ == 0 ? header_of_words(text) : 0;
    return STATUS_OK;
}

static enum status take_line(void *user, const struct line *line, struct error *error)
{
    struct input_reader *reader = user;
    reader->offset = line->offset;
    if (reader->format == FORMAT_UNKNOWN && line_is_blank(line))
        return STATUS_OK;
    if (reader->format == FORMAT_UNKNOWN)
        TRY(format_detect(reader->name, line, reader->options, &reader->format, error));
    if (reader->format == FORMAT_PLAIN && reader->prose_lines < CHECKED_PROSE_LINES &&
        !reader->options->plain_text && !line_is_blank(line))
        TRY(check_prose(reader, line, error));
    return reader->format == FORMAT_CSV ? csv_add(&reader->csv, line, error)
                                        : reader->visit(reader->user, line, error);
}

enum status input_read(struct input_reader *reader, const struct input_file *input,
                       struct error *error)
{
    reader->name = input->name;
    reader->offset = 0;
    reader->has_enough = false;
    reader->prose_lines = 0;
    reader->delimiter = 0;
    reader->format = input->is_table ? FORMAT_TABLE : FORMAT_UNKNOWN;
    if (input->is_table)
        return tables_read(&reader->tables, input->name, &reader->offset, reader->visit,
                           reader->user, error);
    reader->csv = (struct csv){input->name, prepare_field(reader->options), reader->visit,
                               .user = reader->user};
    enum status status =
        lines_read_until(input->path, input->name, take_line, reader, &reader->has_enough, error);
    if (!status && !reader->has_enough)
        status = csv_end(&reader->csv, error);
    csv_close(&reader->csv);
    return status;
}

struct check {
    struct input_reader reader;
    uint64_t bytes;
    bool has_records;
    const char *companion; /* one that was named, and is prose */
};

static enum status ignore_line(void *user, const struct line *line, struct error *error)
{
    (void)user, (void)line, (void)error;
    return STATUS_OK;
}

/* Of JSON, which is slow, one record is enough. */
static enum status check_line(void *user, const struct line *line, struct error *error)
{
    struct check *check = user;
    struct input_reader *reader = &check->reader;
    check->bytes += line->length + 1;
    reader->has_enough = reader->format == FORMAT_JSON || check->bytes >= CHECKED_BYTES;
    if (reader->format != FORMAT_JSON)
        return STATUS_OK;
    return record_visit(reader->name, line, prepare_field(reader->options), ignore_line, NULL,
                        error);
}

static enum status check_input(struct check *check, const struct input_file *input,
                               struct error *error)
{
    TRY(prepare_check_stop(check->reader.options, error));
    check->bytes = 0;
    if (input->is_pipe)
        return STATUS_OK;
    TRY(input_read(&check->reader, input, error));
    check->has_records |= format_has_records(check->reader.format);
    if (input->is_companion && check->reader.format == FORMAT_PLAIN)
        check->companion = input->name;
    /* A shell's * names a dataset's README too. */
    if (check->companion && check->has_records)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s only accompanies the dataset; leave it out, or give --input the folder",
                    check->companion);
    return STATUS_OK;
}

enum status inputs_check(const struct inputs *inputs, const struct prepare_options *options,
                         struct error *error)
{
    struct check check = {.reader = input_reader_make(inputs, options, check_line, &check)};
    check.reader.tables.only_check = true;
    enum status status = STATUS_OK;
    for (size_t i = 0; i < inputs->count && !status; i++)
        status = check_input(&check, &inputs->items[i], error);
    input_reader_free(&check.reader);
    return status;
}
