/* Links' rates as people type them, in bytes a second. A mistake exits, as in cli_refuse(). */
#pragma once

#include "common/base/cli.h"

/* The choices of --transport: index 1 is RDMA. */
extern const char *const transport_names[];

/* Such as "25gbit". `option` names it in an error. */
uint64_t rate_read(const struct cli_command *command, const char *option, const char *text);

/* Such as "3x25gbit,10gbit". Returns how many there are, which is at most MAX_MACHINES. */
uint32_t rates_read(const struct cli_command *command, const char *option, const char *text,
                    uint64_t *rates);
