/* Finds the folder that a user means by a model. */
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "worker/apps/bert/data/tokenizer/tokenizer.h"
#include "worker/apps/bert/text/read/python.h"

extern const char download_py[];

bool folder_of(char folder[PATH_MAX], const char *path, const char *name)
{
    const char *slash = strrchr(path, '/');
    if (strcmp(slash ? slash + 1 : path, name) != 0)
        return false;
    snprintf(folder, PATH_MAX, "%.*s", slash ? (int)max_u64((uint64_t)(slash - path), 1) : 1,
             slash ? path : ".");
    return true;
}

/* A mistyped path should not be sent to the hub, so this passes over what looks like one. */
bool is_hub_name(const char *given)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_./";
    static const char *const paths[] = {"", "[-./]*", "*/", "*/*/*", "*.txt", "*.json", "*.gz"};
    if (given[strspn(given, allowed)])
        return false;
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (fnmatch(paths[i], given, 0) == 0)
            return false;
    char first[PATH_MAX];
    struct stat info;
    snprintf(first, sizeof first, "%.*s", (int)strcspn(given, "/"), given);
    return lstat(first, &info) != 0 && errno == ENOENT;
}

static enum status download(char folder[PATH_MAX], const char *name, bool with_weights,
                            struct error *error)
{
    const char *const arguments[] = {name, with_weights ? "weights" : NULL, NULL};
    if (python_run(download_py, arguments, folder, PATH_MAX, error) == STATUS_OK)
        return STATUS_OK;
    error_prefix(error, "there is no %s here, and it cannot be fetched from the hub: ", name);
    return error->status;
}

enum status model_locate(char folder[PATH_MAX], const char *given, bool with_weights,
                         struct error *error)
{
    if (is_hub_name(given))
        return download(folder, given, with_weights, error);
    if (folder_of(folder, given, PIPELINE_FILE) && access(given, F_OK) == 0)
        return STATUS_OK;
    TRY(path_join(folder, given, ".", error));
    if (access(folder, F_OK) != 0)
        return FAIL_ERRNO(error, "cannot open %s", given);
    snprintf(folder, PATH_MAX, "%s", given);
    return STATUS_OK;
}
