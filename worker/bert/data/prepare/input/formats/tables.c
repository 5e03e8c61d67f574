#include "worker/bert/data/prepare/input/formats/tables.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "worker/bert/data/prepare/input/formats/format.h"
#include "worker/bert/text/array.h"

extern const char read_tables_py[];

/* Comes before each document, and with END_OF_TABLE after the last. */
struct header {
    uint64_t length, offset;
};

#define END_OF_TABLE UINT64_MAX

static enum status start(struct tables *tables, FILE *paths, struct error *error)
{
    for (size_t i = 0; i < tables->inputs->count; i++) {
        const struct input_file *input = &tables->inputs->items[i];
        if (input->is_table)
            fwrite(input->path, strlen(input->path) + 1, 1, paths);
    }
    if (fseek(paths, 0, SEEK_SET) != 0 || ferror(paths))
        return FAIL_ERRNO(error, "cannot list the tables");
    const char *arguments[] = {tables->only_check ? "check" : "read", tables->field, NULL};
    TRY(python_start(&tables->python, read_tables_py, arguments, fileno(paths), error));
    tables->output = fdopen(fcntl(tables->python.output, F_DUPFD_CLOEXEC, 0), "rb");
    if (!tables->output)
        return python_finish(&tables->python, FAIL_ERRNO(error, "cannot read from Python"), error);
    return STATUS_OK;
}

static enum status start_if_needed(struct tables *tables, struct error *error)
{
    if (tables->output)
        return STATUS_OK;
    FILE *paths = fdopen(memfd_create("tables", MFD_CLOEXEC), "w+b");
    if (!paths)
        return FAIL_ERRNO(error, "cannot list the tables");
    enum status status = start(tables, paths, error);
    fclose(paths);
    return status;
}

static enum status finish(struct tables *tables, enum status status, struct error *error)
{
    fclose(tables->output);
    tables->output = NULL;
    return python_finish(&tables->python, status, error);
}

static enum status receive(struct tables *tables, void *bytes, size_t size, struct error *error)
{
    if (fread(bytes, 1, size, tables->output) == size)
        return STATUS_OK;
    if (ferror(tables->output))
        return FAIL_ERRNO(error, "cannot read from Python");
    TRY(finish(tables, STATUS_OK, error));
    return FAIL(error, STATUS_SYSTEM, "Python ended early");
}

static enum status receive_document(struct tables *tables, struct header *header,
                                    struct error *error)
{
    TRY(start_if_needed(tables, error));
    TRY(receive(tables, header, sizeof *header, error));
    if (header->length == END_OF_TABLE)
        return STATUS_OK;
    if (header->length > LINE_MAX_BYTES)
        return FAIL(error, STATUS_ARGUMENT, "a text is longer than %" PRIu64 " MiB; split it",
                    LINE_MAX_BYTES / MIB);
    if (!ARRAY_RESERVE(tables->text, tables->capacity, header->length + 1))
        return FAIL_MEMORY(error, "a row");
    tables->text[header->length] = '\0';
    return receive(tables, tables->text, header->length, error);
}

enum status tables_read(struct tables *tables, const char *name, uint64_t *offset,
                        line_visitor visit, void *user, struct error *error)
{
    for (struct header header;;) {
        if (receive_document(tables, &header, error)) {
            error_prefix(error, "%s, read as Parquet or Arrow: ", name);
            return error->status;
        }
        *offset = header.offset;
        if (header.length == END_OF_TABLE)
            return STATUS_OK;
        TRY(document_visit(tables->text, header.length, visit, user, error));
    }
}

void tables_close(struct tables *tables)
{
    struct error ignored;
    if (tables->output)
        finish(tables, STATUS_ABORTED, &ignored);
    free(tables->text);
}
