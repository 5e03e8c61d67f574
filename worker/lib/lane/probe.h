/* Times allreduces through the one lane of a measuring epoch, for the scheduler's choice of sizes.
 * It runs on the mesh's loop 0. */
#pragma once

#include "common/node/member.h"
#include "worker/lib/lane/lane.h"

struct probe;

/* Reports the figures when it has them. On failure too, the caller closes `*created`. */
enum status probe_start(struct member *member, struct probe **created, struct error *error);
void probe_close(struct probe *probe);

/* A round in which `party`, a machine or EVERYONE, sends the bytes and gets them back. */
struct segment probe_segment(char *buffer, uint64_t bytes, uint16_t party, uint64_t sequence);
