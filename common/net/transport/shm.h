/* The transport between a worker and a server daemon on its machine. The sender copies each frame
 * into the receiver's ring, which has no name, so a killed job leaves nothing behind. Both must be
 * in one network namespace. */
#pragma once

#include "common/net/transport/transport.h"

extern const struct transport shm_transport;
