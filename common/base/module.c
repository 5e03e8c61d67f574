#include "common/base/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct search {
    const char *name;
    char path[PATH_MAX];
    char tried[512]; /* the folders so far, for the error */
};

PRINTF_LIKE(2) static bool look_in(struct search *search, const char *folder_format, ...)
{
    char folder[PATH_MAX];
    va_list arguments;
    va_start(arguments, folder_format);
    vsnprintf(folder, sizeof folder, folder_format, arguments);
    va_end(arguments);

    size_t used = strlen(search->tried);
    if (snprintf(search->tried + used, sizeof search->tried - used, "%s%s", used ? ", " : "",
                 folder) < 0)
        return false;
    int length = snprintf(search->path, sizeof search->path, "%s/%s.so", folder, search->name);
    return length < (int)sizeof search->path && access(search->path, F_OK) == 0;
}

static bool look_in_list(struct search *search, const char *folders)
{
    while (folders && *folders) {
        int length = (int)strcspn(folders, ":");
        if (length > 0 && look_in(search, "%.*s", length, folders))
            return true;
        folders += length + (folders[length] == ':');
    }
    return false;
}

/* The folder of the program or shared library that this code is linked into. */
static bool find_own_folder(char folder[PATH_MAX])
{
    static const char anchor = 0;
    Dl_info info;
    struct link_map *object;
    if (!dladdr1(&anchor, &info, (void **)&object, RTLD_DL_LINKMAP) ||
        !realpath(object->l_name[0] ? object->l_name : "/proc/self/exe", folder))
        return false;
    *strrchr(folder, '/') = '\0';
    return true;
}

static bool is_within(const char *path, const char *folder)
{
    char real[PATH_MAX];
    if (!realpath(folder, real))
        return false;
    size_t length = strlen(real);
    return strncmp(path, real, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

static bool find(struct search *search)
{
    if (look_in_list(search, secure_getenv("GRADSUM_MODULE_PATH")))
        return true;
    char own[PATH_MAX];
    if (!find_own_folder(own))
        return false;
    /* An installed program must not load from a build tree, which others may write by now. */
    if (is_within(own, MODULE_BUILD_ROOT) &&
        (look_in(search, "%s/worker/cuda", MODULE_BUILD_ROOT) ||
         look_in(search, "%s/worker/apps/baselines/modules", MODULE_BUILD_ROOT)))
        return true;
    /* The Python package's library is in lib/python3.N/site-packages/gradsum. */
    return look_in(search, "%s/gradsum", own) ||
           look_in(search, "%s/%s/gradsum", own, MODULE_BINDIR_TO_LIBDIR) ||
           (strstr(own, "-packages/gradsum") && look_in(search, "%s/../../../gradsum", own));
}

static enum status check(const struct module_export *module, const char *path, size_t table_size,
                         struct error *error)
{
    if (!module)
        return FAIL(error, STATUS_UNSUPPORTED, "%s is not a gradsum module", path);
    if (strcmp(module->version, GRADSUM_VERSION_STRING) != 0)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s is from gradsum %s, but this program from %s; install them together", path,
                    module->version, GRADSUM_VERSION_STRING);
    if (module->table_size != table_size)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s is from another build than this program; install them together", path);
    return STATUS_OK;
}

static const char *build_option(const char *module)
{
    return strcmp(module, "mpi") == 0 || strcmp(module, "gloo") == 0 ? module : "cuda";
}

enum status module_load(const char *name, size_t table_size, const void **table,
                        struct error *error)
{
    struct search search = {.name = name};
    if (!find(&search))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "the module %s.so is not in %s; build gradsum with -D%s=enabled, or name its "
                    "folder in GRADSUM_MODULE_PATH",
                    name, search.tried, build_option(name));

    void *library = dlopen(search.path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "cannot load %s: %s; if a library is missing, add its folder to "
                    "LD_LIBRARY_PATH",
                    search.path, dlerror());
    const struct module_export *module = dlsym(library, "gradsum_module");
    if (check(module, search.path, table_size, error) != STATUS_OK) {
        dlclose(library);
        return error->status;
    }
    *table = module->table;
    return STATUS_OK;
}
