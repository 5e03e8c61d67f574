/* Why a handshake with the scheduler has failed. ZeroMQ only hangs up, just as a proxy does whose
 * scheduler has yet to start; so this calls again, and reads how the other end greets. */
#pragma once

#include <stdbool.h>

/* Words that follow "was refused by the scheduler: ", or NULL if the secrets are not to blame. It
 * takes up to a second. `context` is ZeroMQ's. */
const char *refusal_explain(void *context, const char *endpoint, bool allows_ipv6, bool has_secret);
