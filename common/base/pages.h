/* Zeroed memory in whole pages, fit to be lent to a device. A forked child does not get it, so a
 * fork neither copies it nor moves it from under the device. */
#pragma once

#include <stddef.h>

/* NULL when memory has run out. */
void *pages_map(size_t bytes);

/* Harmless on NULL. */
void pages_unmap(void *memory, size_t bytes);
