/* Files that appear whole or not at all, and the folders that hold them. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/base/status.h"

enum status path_join(char path[PATH_MAX], const char *folder, const char *name,
                      struct error *error);

/* Whether both paths exist and are one file. */
bool path_same(const char *a, const char *b);

/* Makes the folder and its parents, unless they exist. */
enum status folder_make(const char *path, struct error *error);

/* Makes the folder's latest changes survive a power cut. */
enum status folder_sync(const char *path, struct error *error);

/* Holds the folder against other writers until `*fd` is closed or the process ends. */
enum status folder_lock(const char *path, int *fd, struct error *error);

/* A file being written under a temporary name. */
struct new_file {
    FILE *stream; /* NULL when closed */
    char path[PATH_MAX], temporary[PATH_MAX + 16];
};

enum status new_file_open(struct new_file *file, const char *folder, const char *name,
                          struct error *error);
enum status new_file_write(struct new_file *file, const void *bytes, size_t size,
                           struct error *error);

/* If `status` is STATUS_OK, syncs the file and gives it its name. Otherwise, or if that fails,
 * removes it. Returns the first failure. */
enum status new_file_close(struct new_file *file, enum status status, struct error *error);

enum status file_save(const char *folder, const char *name, const void *bytes, size_t size,
                      struct error *error);
