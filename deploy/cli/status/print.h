/* A report on stdout: as a table, or as one line of JSON. */
#pragma once

#include "deploy/cli/status/report.h"

void report_print(const struct report *report);
void report_print_json(const struct report *report);
