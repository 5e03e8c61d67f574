/* What every fuzz target stands on. A target is one function, which libFuzzer or replay.c calls. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"

struct input {
    const uint8_t *bytes;
    size_t size;
};

/* The target. It says whether the product took the input without complaint. */
bool fuzz(struct input input);

/* Set by a target for an input that this build cannot play: why not. */
extern const char *fuzz_skipped;

/* Empties the scratch folder first. */
bool fuzz_afresh(struct input input);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

/* Begins the definition of what takes the place of a function that meson.build names. */
#define WRAP(result, name)                         \
    __typeof__(name) __real_##name, __wrap_##name; \
    result __wrap_##name

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_fail(const char *condition, const char *file, int line);

/* Whether the call succeeded. If it did not, it must have said why. */
bool accepted(enum status status, const struct error *error);

/* These take from the front. An input that has run out gives zeros, and empty parts. */
uint8_t take_byte(struct input *input);
struct input take_bytes(struct input *input, size_t most);
void take_into(struct input *input, void *place, size_t size);

/* Up to the next line that holds only "=====". */
struct input take_part(struct input *input);

/* A copy to be freed, with a zero byte after it. */
char *copy_of(struct input input);

/* Reads every byte, so that ASan sees any that should not be read. */
uint64_t digest_of(const void *bytes, size_t size);

/* A folder that is empty at the start of each input. */
const char *scratch_folder(void);

/* Writes a file there. The path lasts until the next call. */
const char *scratch_write(const char *name, struct input content);
