/* What a deputy scheduler knows of the worker that hosts it. */
#pragma once

#include <stdbool.h>

#include "proto/control.pb-c.h"

struct own_worker {
    uint64_t id;

    /* Gives its latest roster, which the caller frees, and whether it knows that generation to be
     * agreed. NULL if there is none. */
    Gs__Envelope *(*recall)(void *owner, bool *is_agreed);
    void *owner;
};
