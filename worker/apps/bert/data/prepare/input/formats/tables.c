#include "worker/apps/bert/data/prepare/input/formats/tables.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "worker/apps/bert/data/prepare/input/formats/format.h"
#include "worker/apps/bert/text/array.h"

extern const char read_tables_py[];

/* Comes before each document, and with END_OF_TABLE after the last. */
struct header {
    uint64_t length, offset;
};

#define END_OF_TABLE UINT64_MAX

static enum status start(struct tables *tables, struct error *error)
{
    const char *arguments[] = {tables->only_check ? "check" : "read", tables->field, NULL};
    int paths = memfd_create("tables", MFD_CLOEXEC);
    bool failed = paths < 0;
    for (size_t i = 0; i < tables->inputs->count; i++)
        if (tables->inputs->items[i].is_table)
            failed |= dprintf(paths, "%s%c", tables->inputs->items[i].path, 0) < 0;
    enum status status =
        failed || lseek(paths, 0, SEEK_SET) != 0
            ? FAIL_ERRNO(error, "cannot list the tables")
            : python_start(&tables->python, read_tables_py, arguments, paths, error);
    close(paths);
    return status;
}

static enum status receive(struct python *python, void *bytes, size_t size, struct error *error)
{
    if (fread(bytes, 1, size, python->output) == size)
        return STATUS_OK;
    if (ferror(python->output))
        return FAIL_ERRNO(error, "cannot read from Python");
    TRY(python_finish(python, STATUS_OK, error));
    return FAIL(error, STATUS_SYSTEM, "Python ended early");
}

static enum status receive_document(struct tables *tables, struct header *header,
                                    struct error *error)
{
    if (!tables->python.output)
        TRY(start(tables, error));
    TRY(receive(&tables->python, header, sizeof *header, error));
    if (header->length == END_OF_TABLE)
        return STATUS_OK;
    if (header->length > LINE_MAX_BYTES)
        return FAIL(error, STATUS_ARGUMENT, "a text is longer than %" PRIu64 " MiB; split it",
                    LINE_MAX_BYTES / MIB);
    if (!ARRAY_RESERVE(tables->text, tables->capacity, header->length + 1))
        return FAIL_MEMORY(error, "a row");
    tables->text[header->length] = '\0';
    return receive(&tables->python, tables->text, header->length, error);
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
    if (tables->python.output)
        python_finish(&tables->python, STATUS_ABORTED, &ignored);
    free(tables->text);
}
