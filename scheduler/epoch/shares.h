/* Divides the summing so that every link carries the same load.
 *
 * With n machines and k spare links, each spare link gets 2(n - 1) parts and each machine n - k;
 * from k = n on, the spare links take everything. Servers on one link split its parts. A server on
 * the link of exactly one machine is not spare: it takes that machine's parts. */
#pragma once

#include "scheduler/membership.h"

/* `links` and `weights` hold the machines, then the servers. */
void shares_for_links(uint32_t machine_count, uint32_t server_count, const char *const *links,
                      uint64_t *weights);

enum status shares_assign(const struct membership *membership, uint64_t *weights,
                          struct error *error);
