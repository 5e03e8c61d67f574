/* The process's limit on open descriptors. */
#pragma once

#include "common/base/status.h"

/* Makes sure that `count` more can be opened, raising the soft limit if needed. */
enum status descriptors_reserve(uint64_t count, struct error *error);
