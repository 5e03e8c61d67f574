/* Simulated time, chance and failure. A process runs one job, so these are global, and nothing that
 * they allocate needs freeing. */
#pragma once

#include <stdbool.h>

#include "common/base/util.h"

/* Whatever events happen to. Those of a frozen one wait, and those of one that is gone are lost. */
struct actor {
    bool gone;
    double frozen_until;
    double pace; /* its shortest delay */
};

/* Keeps events in the order in which they were sent. Starts zeroed. */
struct sequence {
    double last;
};

typedef void action(void *subject);

void events_seed(uint64_t seed);
double now(void);

uint64_t scramble(uint64_t bits);
uint32_t below(uint32_t limit);
bool one_in(uint32_t chances);

/* From `least`, a power of two, to `most`, with each doubling as likely as the next. */
uint32_t any_magnitude(uint32_t least, uint32_t most);

void after(double seconds, struct actor *actor, action *act, void *subject);

/* After a random delay: mostly near the actor's pace, and now and then a hundred times that. */
void soon(struct actor *actor, action *act, void *subject);
void soon_in_order(struct sequence *sequence, double transit, struct actor *actor, action *act,
                   void *subject);

/* False if there is none. */
bool run_next_event(void);

/* Zeroed. */
void *allocate(size_t bytes);

PRINTF_LIKE(1) _Noreturn void fail(const char *format, ...);

/* Begins the definition of what takes the place of a function that meson.build names. */
#define WRAP(result, name)                         \
    __typeof__(name) __real_##name, __wrap_##name; \
    result __wrap_##name

/* For calls that describe their failure in a `struct error error`. */
#define MUST(call) ((call) == STATUS_OK ? (void)0 : fail("%s", error.message))
