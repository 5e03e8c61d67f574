/* What an unquoted word means in YAML 1.1, the version that PyYAML reads. For one thread. */
#pragma once

#include <jansson.h>

/* A new null, boolean, integer or real; or else a string, which is also what dates, infinities and
 * integers beyond 64 bits become. NULL if memory runs out. */
json_t *scalar_resolve(const char *text);
