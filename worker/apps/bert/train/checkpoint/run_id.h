/* Tells one run's output folder from another's. Only rank 0 holds the folder, so the other ranks of
 * a job go by this number before a checkpoint of theirs enters it. It lasts through --resume. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/status.h"

#define RUN_ID_FILE "run.id"

/* 0 if the folder has none. */
uint64_t run_id_read(const char *folder);

enum status run_id_write(const char *folder, uint64_t id, struct error *error);

/* Reads the folder's, or gives it a new one. */
enum status run_id_ensure(const char *folder, uint64_t *id, struct error *error);

/* Whether no run has left anything in the folder, so that any may have it. */
bool run_folder_is_unused(const char *folder);
