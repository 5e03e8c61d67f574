/* The parts of gradsum doctor. They print to stdout. */
#pragma once

#include "common/settings/settings.h"
#include "deploy/cli/plan/hardware.h"

enum verdict {
    FINE,
    NOTE,    /* worth knowing, but no obstacle with these settings */
    PROBLEM, /* a job would fail */
};

/* What has been found out about this host. */
struct visit {
    const struct settings *settings;
    int problems;
    struct hardware hardware;
    uint64_t rate; /* of its link, in bytes a second; 0 if that is unknown */
};

PRINTF_LIKE(3)
void doctor_report(struct visit *visit, enum verdict verdict, const char *format, ...);

/* Examines the GPUs, the link and the limits. */
void doctor_check_host(struct visit *visit);

/* Times the sum kernel on one core and on all, for the cores' and the memory's rates. */
enum status doctor_measure_host(struct hardware *hardware, struct error *error);

/* Says what gradsum plan would for a job of such hosts. */
void doctor_advise(struct visit *visit);

/* Joins the job, and times each of this rank's links in its turn. */
enum status doctor_time_links(uint64_t bytes, struct error *error);
