/* Zeroed memory in whole pages, fit to be lent to a device. A forked child does not get it, so a
 * fork neither copies it nor moves it from under the device. */
#pragma once

#include <stddef.h>

/* NULL when memory has run out. */
void *pages_map(size_t bytes);

/* For memory that bulk data passes through: in huge pages, as far as the system offers them. A
 * socket takes those in fewer pieces, and a NIC with fewer translations. */
void *pages_map_dense(size_t bytes);

/* Pages that have yet to be touched come from that NUMA node while it has any. It does nothing for
 * a negative one, or where the system refuses. */
void pages_prefer_node(void *memory, size_t bytes, int node);

/* Harmless on NULL. */
void pages_unmap(void *memory, size_t bytes);
