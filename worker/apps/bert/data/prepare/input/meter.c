#include "worker/apps/bert/data/prepare/input/meter.h"

#include <stdio.h>
#include <unistd.h>

#include "common/base/clock.h"

#define LINE_SECONDS 5.0
#define BAR_SECONDS 0.2

static const char full_bar[] = "##############";

struct meter meter_start(const char *activity, uint64_t total)
{
    double now = clock_now();
    bool terminal = isatty(STDERR_FILENO);
    return (struct meter){activity, total, terminal, now, terminal ? now : now + LINE_SECONDS};
}

static void show_share(const struct meter *meter, double share, double seconds)
{
    int width = (int)sizeof full_bar - 1;
    long left = (long)(seconds / share - seconds + 0.5);
    if (meter->terminal)
        fprintf(stderr, " [%-*.*s]", width, (int)(share * width), full_bar);
    fprintf(stderr, " %d%%, %ld:%02ld left,", (int)(100 * share), left / 60, left % 60);
}

void meter_show(struct meter *meter, uint64_t done)
{
    double now = clock_now(), seconds = now - meter->started, megabytes = (double)done / 1e6;
    if (now < meter->due || done == 0)
        return;
    meter->due = now + (meter->terminal ? BAR_SECONDS : LINE_SECONDS);
    fprintf(stderr, "%s%s:", meter->terminal ? "\r" : "", meter->activity);
    if (done <= meter->total)
        show_share(meter, (double)done / (double)meter->total, seconds);
    fprintf(stderr, " %.0f MB at %.0f MB/s%s", megabytes, megabytes / seconds,
            meter->terminal ? "\033[K" : "\n");
}

void meter_clear(const struct meter *meter)
{
    if (meter->terminal)
        fputs("\r\033[K", stderr);
}
