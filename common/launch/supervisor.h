/* Runs a set of child processes as one: passes signals on, ends the others when one fails, and
 * leaves no process behind, even if it is killed itself. For single-threaded programs. */
#pragma once

#include "common/launch/family.h"

/* Returns the status to exit with: 0, or that of the first failure that was not made good, with 128
 * + the number for a signal. Status 1 gives way to a later, other one, since it is how the
 * survivors report a failure elsewhere, and they can be quicker to exit than its cause. After a
 * SIGINT that ended the children, it dies of that signal instead, so that a calling script stops
 * too. */
int supervise(const struct family *family);
