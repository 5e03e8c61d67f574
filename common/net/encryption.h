/* Which connections GRADSUM_ENCRYPT asks to have encrypted. */
#pragma once

#include "common/settings/settings.h"

/* Whether the internet routes to this numeric address. */
bool address_is_global(const char *address);

/* For traffic that leaves a host, and has this numeric address at one end. */
bool encryption_is_asked_at(const struct settings *settings, const char *address);

/* As this end of a connected socket sees it. Behind NAT, the other may see more. */
bool encryption_is_asked_on(const struct settings *settings, int fd);

/* RDMA is never encrypted, so this fails for a node whose address asks for that, unless the user
 * insists on RDMA. The words follow the node's label. */
enum status encryption_check_rdma(const struct settings *settings, const char *address,
                                  struct error *error);

/* Fails with the remedy unless the job has a secret. The words follow a node's label. */
enum status encryption_check_secret(const struct settings *settings, const char *peer_address,
                                    struct error *error);
