/* Which nodes use RDMA. Unless one of them has DMLC_ENABLE_RDMA set, a job on several hosts tries
 * it if all can, and the measuring of its links is the trial. TCP takes over where RDMA has failed.
 */
#pragma once

#include "scheduler/membership.h"

/* For a job that has assembled. */
void transport_choose(const struct membership *membership);

/* For a server that joins it later. */
void transport_follow(const struct membership *membership, const struct peer *server);

/* Whether the node uses RDMA, and could use TCP in its place. */
bool transport_may_fall_back(const struct membership *membership, const struct peer *peer);

/* Puts a server on TCP, or with NULL the whole job, from the next connections on. */
void transport_fall_back(const struct membership *membership, const struct peer *server,
                         const char *cause);
