/* Our own run-time modules, which keep optional libraries such as CUDA out of the programs. A
 * module exports one table of functions, and stays loaded until the process ends. Any thread may
 * call. */
#pragma once

#include "common/base/status.h"

struct module_export {
    const char *version; /* first for good, so that any two versions can tell each other apart */
    size_t table_size;
    const void *table;
};

/* In one file of a module, in C or C++: MODULE_EXPORT(my_table); */
#define MODULE_EXPORT(table)                                                                 \
    extern __attribute__((visibility("default"))) const struct module_export gradsum_module; \
    const struct module_export gradsum_module = {GRADSUM_VERSION_STRING, sizeof(table), &(table)}

/* Finds NAME.so in the folders of GRADSUM_MODULE_PATH, then in the build tree if this program runs
 * from it, then where the installation keeps its modules. STATUS_UNSUPPORTED means that there is no
 * such module, that a library it needs is missing, or that it is of another version. */
enum status module_load(const char *name, size_t table_size, const void **table,
                        struct error *error);
