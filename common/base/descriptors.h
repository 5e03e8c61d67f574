/* The process's limit on open descriptors, and those that a forked child must not keep. */
#pragma once

#include "common/base/status.h"

/* Makes sure that `count` more can be opened, raising the soft limit if needed. */
enum status descriptors_reserve(uint64_t count, struct error *error);

/* For a socket whose closing tells peers that this process has ended. Returns `fd`, which may be
 * negative. */
int descriptor_mark_private(int fd);

/* Closes those, in a child that has just been forked. */
void descriptors_close_private(void);
