/* The TCP transport whose frames are encrypted. A frame is shown to its reader only after all of it
 * has proved genuine. A result is decrypted straight into its tensor, and if it then proves
 * altered, the input that lay there is put back. */
#pragma once

#include "common/auth/keys.h"
#include "common/net/conn.h"

/* As tcp_create(). The keys are copied, and must serve no other connection. */
enum status encrypted_create(const struct conn_params *params, int fd,
                             const struct connection_keys *keys, struct conn **conn,
                             struct error *error);
