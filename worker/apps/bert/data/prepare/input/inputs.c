#include "worker/apps/bert/data/prepare/input/inputs.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/data/prepare/input/formats/reader.h"
#include "worker/apps/bert/data/prepare/input/meter.h"
#include "worker/apps/bert/text/array.h"
#include "worker/apps/bert/text/read/binary.h"
#include "worker/apps/bert/text/read/lines.h"

/* What the Hugging Face hub, datasets and Spark keep beside the data. */
#define COMPANIONS                                                                     \
    "@(@(README|LICEN[CS]E|COPYING)?(.md|.txt|.rst)|CHANGELOG.md|CITATION.cff|*.lock|" \
    "dataset_@(dict|info|infos).json|cache-*.arrow|_SUCCESS|?(_common)_metadata)"

static bool has_companion_name(const char *path)
{
    return fnmatch(COMPANIONS, basename(path), FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static enum status peek(const char *path, bool *is_table, struct error *error)
{
    char head[8];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return FAIL_ERRNO(error, "cannot open %s", path);
    ssize_t size = read(fd, head, sizeof head);
    close(fd);
    *is_table = size > 0 && head_is_table(head, (size_t)size);
    return STATUS_OK;
}

static enum status add_file(struct inputs *inputs, const char *path, const struct stat *facts,
                            struct error *error)
{
    bool is_table = false;
    if (S_ISREG(facts->st_mode))
        TRY(peek(path, &is_table, error));
    else if (strcmp(path, "-") != 0 && access(path, R_OK) != 0)
        return FAIL_ERRNO(error, "cannot open %s", path);
    if (!ARRAY_RESERVE(inputs->items, inputs->capacity, inputs->count + 1))
        return FAIL_MEMORY(error, "the list of files");
    struct input_file *input = &inputs->items[inputs->count++];
    *input = (struct input_file){
        .name = strdup(lines_name(path)),
        .path = strdup(path),
        .size = (uint64_t)facts->st_size,
        .is_pipe = !S_ISREG(facts->st_mode),
        .is_table = is_table,
        .is_companion = has_companion_name(path),
    };
    return input->name && input->path ? STATUS_OK : FAIL_MEMORY(error, "the list of files");
}

/* By bytes, so that the order does not depend on the locale. */
static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* Hidden files, corpora and the vocabulary often lie among the text. */
static bool is_left_out(const FTSENT *entry, const struct prepare_options *options)
{
    const char *path = entry->fts_path;
    if (entry->fts_name[0] == '.')
        return true;
    if (entry->fts_info == FTS_D && (path_same(path, options->output) || corpus_exists(path)))
        return true;
    return options->vocabulary && path_same(path, options->vocabulary);
}

static bool is_companion(const FTSENT *entry)
{
    if (strcmp(entry->fts_name, "state.json") != 0)
        return has_companion_name(entry->fts_name);
    char sibling[PATH_MAX];
    snprintf(sibling, sizeof sibling, "%.*sdataset_info.json",
             entry->fts_pathlen - entry->fts_namelen, entry->fts_path);
    return access(sibling, F_OK) == 0;
}

static enum status add_entry(struct inputs *inputs, const FTSENT *entry, struct error *error)
{
    switch (entry->fts_info) {
    case FTS_F:
        if (is_companion(entry)) {
            log_warning("leaving out %s, which only accompanies the text", entry->fts_path);
            return STATUS_OK;
        }
        return add_file(inputs, entry->fts_path, entry->fts_statp, error);
    case FTS_SLNONE:
        return FAIL(error, STATUS_ARGUMENT, "%s is a link to nothing", entry->fts_path);
    case FTS_DNR:
    case FTS_ERR:
    case FTS_NS:
        errno = entry->fts_errno;
        return FAIL_ERRNO(error, "cannot open %s", entry->fts_path);
    default:
        return STATUS_OK;
    }
}

static enum status add_tree(struct inputs *inputs, FTS *tree, const struct prepare_options *options,
                            struct error *error)
{
    for (FTSENT *entry; (entry = fts_read(tree));) {
        if (entry->fts_level > FTS_ROOTLEVEL && is_left_out(entry, options))
            fts_set(tree, entry, FTS_SKIP);
        else
            TRY(add_entry(inputs, entry, error));
    }
    return errno ? FAIL_ERRNO(error, "cannot list the text's folder") : STATUS_OK;
}

static enum status add_folder(struct inputs *inputs, char *path,
                              const struct prepare_options *options, struct error *error)
{
    if (path_same(path, options->output))
        return FAIL(
            error, STATUS_ARGUMENT,
            "%s is both the input and the output; choose another --output, such as %s/corpus", path,
            path);
    FTS *tree = fts_open((char *[]){path, NULL}, FTS_LOGICAL, by_name);
    if (!tree)
        return FAIL_ERRNO(error, "cannot open %s", path);
    size_t before = inputs->count;
    enum status status = add_tree(inputs, tree, options, error);
    fts_close(tree);
    if (!status && inputs->count == before)
        return FAIL(error, STATUS_ARGUMENT, "the folder %s holds no file to read", path);
    return status;
}

enum status inputs_list(struct inputs *inputs, const struct prepare_options *options,
                        struct error *error)
{
    *inputs = (struct inputs){0};
    for (int i = 0; i < options->input_count; i++) {
        char *path = options->inputs[i];
        struct stat facts = {0};
        if (strcmp(path, "-") != 0 && stat(path, &facts) != 0)
            return FAIL_ERRNO(error, "cannot open %s", path);
        TRY(S_ISDIR(facts.st_mode) ? add_folder(inputs, path, options, error)
                                   : add_file(inputs, path, &facts, error));
    }
    return inputs->count > 1 ? inputs_check(inputs, options, error) : STATUS_OK;
}

void inputs_free(struct inputs *inputs)
{
    for (size_t i = 0; i < inputs->count; i++) {
        free(inputs->items[i].name);
        free(inputs->items[i].path);
    }
    free(inputs->items);
}

static enum status copy_bytes(struct input_file *input, FILE *pipe, struct new_file *copy,
                              const struct prepare_options *options, struct error *error)
{
    char bytes[64 * KIB];
    struct meter meter = meter_start("copying", 0);
    enum status status = STATUS_OK;
    for (input->size = 0; !status && !feof(pipe);) {
        size_t count = fread(bytes, 1, sizeof bytes, pipe);
        status = ferror(pipe) ? FAIL_ERRNO(error, "cannot read %s", input->name)
                              : prepare_check_stop(options, error);
        if (!status)
            status = new_file_write(copy, bytes, count, error);
        input->size += count;
        meter_show(&meter, input->size);
    }
    meter_clear(&meter);
    return status;
}

static enum status copy_pipe(struct input_file *input, struct new_file *copy,
                             const struct prepare_options *options, struct error *error)
{
    FILE *pipe = strcmp(input->path, "-") == 0 ? stdin : fopen(input->path, "rbe");
    if (!pipe)
        return FAIL_ERRNO(error, "cannot open %s", input->name);
    enum status status = copy_bytes(input, pipe, copy, options, error);
    if (pipe != stdin)
        fclose(pipe);
    free(input->path);
    input->path = strdup(copy->path);
    input->is_pipe = false;
    return input->path ? status : FAIL_MEMORY(error, "the list of files");
}

enum status inputs_copy_pipes(struct inputs *inputs, const struct prepare_options *options,
                              const char *folder, struct error *error)
{
    for (size_t i = 0; i < inputs->count; i++) {
        if (!inputs->items[i].is_pipe)
            continue;
        char name[48];
        struct new_file copy;
        snprintf(name, sizeof name, "copy-of-input-%zu", i + 1);
        TRY(new_file_open(&copy, folder, name, error));
        TRY(new_file_close(&copy, copy_pipe(&inputs->items[i], &copy, options, error), error));
    }
    return STATUS_OK;
}

uint64_t inputs_size(const struct inputs *inputs)
{
    uint64_t size = 0;
    for (size_t i = 0; i < inputs->count; i++) {
        if (inputs->items[i].is_pipe)
            return 0;
        size += inputs->items[i].size;
    }
    return size;
}
