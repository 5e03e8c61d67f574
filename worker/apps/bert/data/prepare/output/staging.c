#include "worker/apps/bert/data/prepare/output/staging.h"

#include <dirent.h>
#include <unistd.h>

#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"

#define HIDDEN_FOLDER ".gradsum-partial"

static void remove_hidden_folder(const char *path)
{
    DIR *folder = opendir(path);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));)
        unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
    rmdir(path);
}

static enum status refuse_if_taken(const char *output, const char *name, struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, output, name, error));
    if (access(path, F_OK) == 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s is in the way, and is not part of a corpus; choose another --output", path);
    return STATUS_OK;
}

static enum status check_output(struct staging *staging, const char *vocabulary,
                                struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, staging->output, CORPUS_VOCABULARY, error));
    staging->keeps_vocabulary = vocabulary && path_same(path, vocabulary);
    if (corpus_exists(staging->output))
        return STATUS_OK;
    if (!staging->keeps_vocabulary)
        TRY(refuse_if_taken(staging->output, CORPUS_VOCABULARY, error));
    return refuse_if_taken(staging->output, CORPUS_MANIFEST, error);
}

enum status staging_open(struct staging *staging, const char *output, const char *vocabulary,
                         struct error *error)
{
    *staging = (struct staging){
        .output = output,
        .made_output = access(output, F_OK) != 0,
        .lock = -1,
    };
    TRY(folder_make(output, error));
    TRY(folder_lock(output, &staging->lock, error));
    TRY(check_output(staging, vocabulary, error));
    TRY(path_join(staging->folder, output, HIDDEN_FOLDER, error));
    remove_hidden_folder(staging->folder);
    return folder_make(staging->folder, error);
}

/* The corpus's vocab.txt would be taken for the model's. */
enum status staging_check_vocabulary(const struct staging *staging,
                                     const struct vocabulary *vocabulary, struct error *error)
{
    const char *name = tokenizer_settings_in(staging->output);
    if (!name)
        return STATUS_OK;
    struct vocabulary theirs;
    enum status status = tokenizer_load(&theirs, staging->output, CASE_EITHER, error);
    if (!status)
        status = tokenizer_compare(&theirs, vocabulary, TRAIT_ALL, error);
    vocabulary_free(&theirs);
    if (status)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s/%s belongs to a model with another tokenizer than the new corpus's; "
                    "choose another --output",
                    staging->output, name);
    return STATUS_OK;
}

static enum status move_out(const struct staging *staging, const char *name, struct error *error)
{
    char from[PATH_MAX], to[PATH_MAX];
    TRY(path_join(from, staging->folder, name, error));
    TRY(path_join(to, staging->output, name, error));
    return rename(from, to) == 0 ? STATUS_OK : FAIL_ERRNO(error, "cannot write %s", to);
}

static bool is_shard(const char *path)
{
    struct shard shard;
    struct error ignored;
    bool valid = shard_open(&shard, path, &ignored) == STATUS_OK;
    shard_close(&shard);
    return valid;
}

/* An earlier corpus may have had more shards. */
static enum status remove_shards_from(const char *output, size_t index, struct error *error)
{
    for (;; index++) {
        char name[SHARD_NAME_SIZE], path[PATH_MAX];
        shard_name(name, index);
        TRY(path_join(path, output, name, error));
        if (!is_shard(path))
            return STATUS_OK;
        if (unlink(path) != 0)
            return FAIL_ERRNO(error, "cannot remove %s", path);
    }
}

/* The manifest moves first. If the process dies among the renames, the folder is still known to be
 * a corpus, which `train` refuses by its checksums and `prepare` may replace. */
enum status staging_commit(struct staging *staging, size_t shard_count, struct error *error)
{
    char name[SHARD_NAME_SIZE];
    bool replaces = corpus_exists(staging->output);
    for (size_t i = 0; i < shard_count && !replaces; i++) {
        shard_name(name, i);
        TRY(refuse_if_taken(staging->output, name, error));
    }
    TRY(move_out(staging, CORPUS_MANIFEST, error));
    if (!staging->keeps_vocabulary)
        TRY(move_out(staging, CORPUS_VOCABULARY, error));
    for (size_t i = 0; i < shard_count; i++) {
        shard_name(name, i);
        TRY(move_out(staging, name, error));
    }
    if (replaces)
        TRY(remove_shards_from(staging->output, shard_count, error));
    return folder_sync(staging->output, error);
}

void staging_close(struct staging *staging)
{
    if (staging->folder[0])
        remove_hidden_folder(staging->folder);
    if (staging->made_output)
        rmdir(staging->output); /* which fails, as it should, if it holds a corpus */
    if (staging->lock >= 0)
        close(staging->lock);
}
