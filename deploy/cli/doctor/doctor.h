/* The two parts of gradsum doctor. Both print to stdout. */
#pragma once

#include "common/settings/settings.h"

/* Examines this host, and returns how many findings would stop a job with these settings. */
int doctor_check_host(const struct settings *settings);

/* Joins the job, and times each of this rank's links in its turn. */
enum status doctor_time_links(uint64_t bytes, struct error *error);
