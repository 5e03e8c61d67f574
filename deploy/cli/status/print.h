/* A reading on stdout: as a table, or as one line of JSON. */
#pragma once

#include "deploy/cli/status/reading.h"

void reading_print(const struct reading *reading);
void reading_print_json(const struct reading *reading);
