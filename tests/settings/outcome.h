/* Reads settings from a list of variables, and checks what comes of it. */
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "common/settings/settings.h"
#include "tests/unit/unit.h"

#define ENVIRONMENT(...) ((char *const[]){__VA_ARGS__, NULL})
#define SCHEDULER "DMLC_PS_ROOT_URI=host0", "DMLC_PS_ROOT_PORT=9000"
#define TWO_MACHINES SCHEDULER, "DMLC_NUM_WORKER=2"

struct outcome {
    enum status status;
    struct settings settings;
    struct error error;
    char log[2048];
};

static inline struct outcome read_as(enum role role, char *const *environment)
{
    struct outcome outcome = {0};
    int log = memfd_create("log", 0);
    int saved = dup(STDERR_FILENO);
    dup2(log, STDERR_FILENO);
    outcome.status = settings_read(&outcome.settings, role, environment, &outcome.error);
    dup2(saved, STDERR_FILENO);
    assert_true(pread(log, outcome.log, sizeof outcome.log - 1, 0) >= 0);
    close(saved);
    close(log);
    return outcome;
}

static inline struct settings accepted(enum role role, char *const *environment)
{
    struct outcome outcome = read_as(role, environment);
    assert_string_equal(outcome.error.message, "");
    assert_int_equal(outcome.status, STATUS_OK);
    assert_string_equal(outcome.log, "");
    return outcome.settings;
}

static inline void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("'%s' lacks '%s'", text, part);
}

static inline void assert_one_mistake(enum role role, char *const *environment, const char *part)
{
    struct outcome outcome = read_as(role, environment);
    assert_contains(outcome.error.message, part);
    assert_int_equal(outcome.status, STATUS_SETTING);
    if (strchr(outcome.error.message, '\n'))
        fail_msg("more than one mistake in '%s'", outcome.error.message);
}
