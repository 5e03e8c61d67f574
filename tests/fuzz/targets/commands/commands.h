/* The readers of the `commands` target, and what they share. */
#pragma once

#include "tests/fuzz/rig/fuzz.h"

/* Gives its status, whether it returns or exits. */
int run_command(int (*command)(int argc, char **argv), int argc, char **argv);

/* The second gives what was printed between the two, to be freed. */
void capture_stdout(void);
char *release_stdout(void);

/* In status.c. */
bool read_overviews(struct input input);
bool read_refusal(struct input input);
bool read_record(struct input input);
bool read_address(struct input input);

/* In ssh.c. */
bool read_request(struct input input);
bool relay_output(struct input input);
