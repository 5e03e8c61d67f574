/* The signals that ask a run to stop, such as SIGTERM, Ctrl-C and a hang-up. One is only noted, so
 * that all ranks can stop together at the end of a step. If that takes too long, a thread ends the
 * job, or this machine's part in an elastic one, which fails every wait. There is one watch in a
 * process. */
#pragma once

#include "worker/apps/bert/train/job.h"

/* A signal that is ignored stays so, and SIGPIPE is ignored from now on. If nobody is reading
 * stdout or stderr when a signal comes, the rest of that output is dropped. Later calls do nothing.
 */
enum status signals_watch(struct job *job, struct error *error);

/* As job_regroup(), for a job that may be watched. */
enum status signals_regroup(struct job *job, struct error *error);

/* The job is left alone from now on. Signals are still noted, so that none interrupts a save. It
 * may be called any number of times. */
void signals_release_job(void);

/* The first that this process has had, or 0. */
int signals_first(void);

/* The signal for which a rank or the scheduler has ended the job, or 0. */
int signals_behind(const struct error *error);

/* Ends the process with the status that a shell gives for the signal. */
_Noreturn void signals_exit(int number);
