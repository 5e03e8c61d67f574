/* What a launcher does to prepare a process. For programs only: each function exits if it fails. */
#pragma once

#include "common/base/util.h"

/* Sets an environment variable. */
PRINTF_LIKE(2) void process_export(const char *name, const char *format, ...);

/* Removes the white space around the values of the job's variables. Call it first. */
void process_trim_settings(void);

/* Sets an environment variable to 256 random bits, in hexadecimal. */
void process_export_random(const char *name);

/* A free loopback port. It stays ours until we exit, yet a child that sets SO_REUSEADDR, as
 * servers do, can listen on it. */
int process_reserve_port(void);

/* Becomes the command, found on PATH. Words such as NAME=value before it set variables. One word
 * that is a shell command line runs through a shell. Exits as a shell would if that fails. */
_Noreturn void process_exec(char *const *words);
