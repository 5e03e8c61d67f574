/* The registry of a user's running jobs, from which `gradsum status` learns where a job's scheduler
 * is, and its secret. A job's record lives in its launcher's memory, so no secret reaches a disk or
 * outlasts the job. A folder of the user's own holds a link to it through /proc, named by the
 * launcher's process id. Under another launcher than gradsum's, the rank that hosts the scheduler
 * keeps the record. */
#pragma once

#include "common/control/message.h"
#include "proto/quotas.h"

enum {
    MAX_JOB_RECORDS = 64
};

struct job_record {
    uint32_t format;
    int32_t launcher;
    char endpoint[ENDPOINT_SIZE];
    char command[96];
    struct secret secret;

    /* Where the scheduler is now, if this is the record of a deputy that has taken over; else 0. */
    int32_t deputy_port;
    char deputy_address[ADDRESS_SIZE];
};

/* Replaces this process's earlier record. A failure is only logged, at that level. */
void registry_publish(const struct settings *settings, char *const *words, enum log_level level);
void registry_publish_deputy(const struct settings *settings, const char *address, int port);
void registry_withdraw(void);

/* For the job whose first scheduler was at `endpoint`. */
bool registry_find_deputy(const char *endpoint, struct job_record *found);

/* Gives the number of this user's jobs. Links that killed launchers have left are removed. */
int registry_list(struct job_record records[MAX_JOB_RECORDS]);
