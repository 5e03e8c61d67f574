/* The checkpoints in an output folder. Each is a folder named for its step, which gets that name
 * only once it is whole and loses it before it is taken apart. */
#pragma once

#include "common/base/files.h"

/* The folders in it that own_state.c keeps. */
#define OWN_STATES_PATTERN "rank-*-of-run-????????????????"

/* How long another rank's save is given. */
#define STORAGE_SAVE_SECONDS 30.0

enum status storage_path(char path[PATH_MAX], const char *folder, int64_t step,
                         struct error *error);

/* Sets `step` to 0 if there is no checkpoint before step `limit`, or no folder. */
enum status storage_latest_before(const char *folder, int64_t limit, int64_t *step,
                                  struct error *error);

bool storage_is_checkpoint(const char *path);

/* Whether `path` is one of the folder's checkpoints, however either is spelled. */
bool storage_holds(const char *folder, const char *path);

/* Waits for a turn among the ranks of a job, and removes what killed ones left unfinished. Returns
 * -1 if none came in time or the folder has no locks. Saving is safe even then, since each rank has
 * a draft of its own. */
int storage_lock(const char *folder, double seconds);

/* Also takes -1. */
void storage_unlock(const char *folder, int lock);

/* Takes the turn and the draft from a rank that is no longer in the job, but may be frozen in the
 * middle of a save. If it wakes, that save fails. */
void storage_evict(const char *folder);

/* Makes an empty draft. No other process that may be saving has the same `number`. */
enum status storage_begin(char draft[PATH_MAX], const char *folder, uint32_t number,
                          struct error *error);

/* If `status` is STATUS_OK, the draft becomes the checkpoint of `step`, unless another rank's has.
 * Otherwise it is removed. Returns the first failure. */
enum status storage_finish(const char *folder, const char *draft, int64_t step, enum status status,
                           struct error *error);

/* Removes all but the latest `kept`. */
enum status storage_prune(const char *folder, int64_t kept, struct error *error);

/* Renames a checkpoint so that it no longer counts as one. */
enum status storage_set_aside(const char *folder, int64_t step, struct error *error);
