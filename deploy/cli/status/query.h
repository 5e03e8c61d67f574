/* One query to a job. Each takes a connection of its own, since the scheduler soon closes one on
 * which no node has joined. */
#pragma once

#include "common/launch/registry.h"

/* Gives an envelope with a checked Overview whose texts are printable, for message_free().
 * STATUS_PEER if nothing listens there, or it hangs up. */
enum status query_job(const struct job_record *target, Gs__Envelope **answer, struct error *error);
