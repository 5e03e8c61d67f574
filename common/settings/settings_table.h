/* The table of settings, for the code that reads the environment and for the manual. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Each kind stores into struct settings as the type beside it. */
enum setting_kind {
    SETTING_FLAG,    /* bool */
    SETTING_INTEGER, /* int, from `min` to `max` */
    SETTING_SECONDS, /* double, from `min` to `max` */
    SETTING_BYTES,   /* uint64_t, from `min` to `max` */
    SETTING_CHOICE,  /* int, an index into `choices` */
    SETTING_TEXT,    /* char[size] */
    SETTING_HOST,    /* char[size]: a name or an address, without brackets */
    SETTING_CORES,   /* char[size]: lists such as 0,2,4-7, of which up to `max` joined by colons */
    SETTING_SECRET,  /* struct secret; its value is never printed */

    /* These store nothing. */
    SETTING_ACCEPTED, /* needs no action here */
    SETTING_REFUSED,  /* a mistake unless it is one of `choices`, since ignoring it would mislead */
};

struct setting {
    const char *name;
    const char *help;      /* in Markdown; for SETTING_REFUSED, also the error's reason */
    const char *section;   /* the manual's heading, on the first setting under it */
    const char *fallback;  /* the default, as it would be typed; without one the value is zero */
    const char *alias;     /* a second name, which counts when the first is unset */
    const char *nccl_name; /* NCCL's for the same, which also counts then */
    enum setting_kind kind;
    bool is_nccls;     /* like NCCL, we ignore a value of NCCL's that makes no sense */
    bool workers_only; /* other roles ignore it, as it often leaks into their environment */
    bool may_be_unset; /* an int whose default is SETTING_UNSET */
    size_t offset, size;
    double min, max;
    const char *const *choices; /* ends with NULL */
};

/* Ends with an entry that has no name. */
extern const struct setting settings_table[];

/* Words for the values that `setting` takes, such as "a whole number from 1 to 64". */
void setting_describe(const struct setting *setting, char *text, size_t size);
