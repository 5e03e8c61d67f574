/* Environments: lists of NAME=value that end with NULL. */
#pragma once

/* The value if `entry` is for that name, or else NULL. */
const char *environment_value(const char *entry, const char *name);

/* The first entry for a name wins, and an empty value gives NULL. So does a NULL name. */
const char *environment_lookup(char *const *environment, const char *name);

/* A copy whose values have no white space around them, such as the CR of a file from Windows. It
 * is one block, to be freed, or NULL if memory has run out. A secret stays as it is, so that a
 * blank one is a mistake and does not pass for none. */
char **environment_trim(char *const *environment);
