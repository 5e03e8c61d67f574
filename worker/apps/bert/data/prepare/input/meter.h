/* Shows on stderr how much of the input is done: as a bar on a terminal, and as a line now and then
 * in a log. One thread at a time may call. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct meter {
    const char *activity;
    uint64_t total; /* in bytes; 0 if it is not known */
    bool terminal;
    double started, due;
};

struct meter meter_start(const char *activity, uint64_t total);

/* Cheap enough to call after every piece of work. */
void meter_show(struct meter *meter, uint64_t done);

/* Takes the bar away, so that other messages can follow. */
void meter_clear(const struct meter *meter);
