/* Every setting, read from the environment through one table. */
#pragma once

#include "common/base/status.h"
#include "common/settings/values.h"

/* Reads `environment`, a list of NAME=value that ends with NULL, for a process of this role, and
 * configures the log. The first entry for a name wins, white space around a value does not count,
 * and an empty value is unset. All mistakes are reported together. A worker's missing ranks come
 * from its launcher: see placement.h. */
enum status settings_read(struct settings *settings, enum role role, char *const *environment,
                          struct error *error);

/* As settings_read(), for the program that starts a machine's workers. It leaves notices to them,
 * and `local_size` is SETTING_UNSET unless it was given. */
enum status settings_read_for_launcher(struct settings *settings, char *const *environment,
                                       struct error *error);
