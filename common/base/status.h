/* How functions fail. A function that can fail returns a status and, when that is not STATUS_OK,
 * has described the cause in the caller's struct error. */
#pragma once

#include "common/base/util.h"

/* The values cross the wire and are those of gradsum_status: append only. */
enum status {
    STATUS_OK,
    STATUS_PENDING, /* not finished yet: ask again */
    STATUS_ARGUMENT,
    STATUS_SETTING,
    STATUS_MEMORY,
    STATUS_SYSTEM,
    STATUS_TIMEOUT,
    STATUS_MISMATCH,
    STATUS_PEER,
    STATUS_UNSUPPORTED,
    STATUS_ABORTED,
    STATUS_DEVICE,
    STATUS_REGROUPED, /* never a verdict */
};

/* The values cross the wire. */
enum link_fault_kind {
    LINK_FAULT_NONE,
    LINK_FAULT_CLOSED,      /* a connection was closed or reset */
    LINK_FAULT_SILENT,      /* what was sent on one went unacknowledged */
    LINK_FAULT_FAILED,      /* in some other way that either end, or the path, may have caused */
    LINK_FAULT_REFUSED,     /* the peer is not what answers at its port */
    LINK_FAULT_UNREACHABLE, /* no connection could be made in time */
};

/* A failure that concerns one data connection alone, which a new one may mend. */
struct link_fault {
    enum link_fault_kind kind;
    uint32_t peer; /* an index into the roster */
};

struct error {
    enum status status;
    char message[1024];

    /* Both are zero after error_set() and error_set_errno(). */
    struct link_fault link_fault;
    uint32_t group; /* the id of the one that it concerns */
};

PRINTF_LIKE(3) void error_set(struct error *error, enum status status, const char *format, ...);

/* Sets STATUS_SYSTEM, with ": " and errno's text after the message. */
PRINTF_LIKE(2) void error_set_errno(struct error *error, const char *format, ...);

/* Puts text in front of the message. */
PRINTF_LIKE(2) void error_prefix(struct error *error, const char *format, ...);

/* For `return FAIL(...)`. Macros, so that static analysis sees that the result is not STATUS_OK. */
#define FAIL(error, status, ...) (error_set((error), (status), __VA_ARGS__), (status))
#define FAIL_ERRNO(error, ...) (error_set_errno((error), __VA_ARGS__), STATUS_SYSTEM)
#define FAIL_MEMORY(error, what) FAIL((error), STATUS_MEMORY, "out of memory for %s", (what))

/* Returns from the calling function if `call` fails. */
#define TRY(call)                    \
    do {                             \
        enum status tried_ = (call); \
        if (tried_ != STATUS_OK)     \
            return tried_;           \
    } while (0)
