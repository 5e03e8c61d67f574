/* What the GPU's side knows of each operation. Tickets are kept for reuse, so that the steady state
 * allocates nothing. Any thread may call, and only taking and destroying call CUDA. */
#pragma once

#include "worker/cuda/stage/device/flags.h"
#include "worker/cuda/stage/device/mirrors.h"

/* Each is set by getting the number of the ticket's present use. */
struct ticket_flags {
    atomic_uint ready;     /* by the GPU: the input is valid, and a send's is in its mirror */
    atomic_uint delivered; /* by the GPU: a receive's output has been written */
    atomic_uint succeeded; /* by the host, before the next */
    atomic_uint ended;     /* by the host: the operation has, in whichever way */
};

struct ticket {
    struct ticket_flags *flags;
    cudaEvent_t event; /* at the input, and once launched, at the end of the operation */
    uint32_t use;
    unsigned holders;
    bool has_waiter; /* a stream depends on `succeeded` */
    struct ticket *next_free;

    /* The rest starts as zero at each use. */
    struct ticket_use {
        struct gpu_device *device;
        struct ring *unsealed_in; /* NULL for a message, and once it is sealed */
        bool travels_as_messages;
        struct mirror *input, *output;
        bool runs_ahead;
        bool is_delivering;
        bool is_certain; /* of the result, as soon as `event` has passed */
    } now;
    atomic_bool is_launched;
};

/* Starts with its mutex initialised, and the rest zero. */
struct tickets {
    pthread_mutex_t mutex;
    struct ticket_block *blocks;
    struct ticket *free;
    bool has_failed;
    atomic_uint taken_count;
};

/* Held once. Unless it never gets as far as the stream, `ready` must be written. */
enum status tickets_take(struct tickets *tickets, struct ticket **taken, struct error *error);

/* For a stream that is to wait. False after tickets_fail(). */
bool tickets_hold(struct tickets *tickets, struct ticket *ticket);
void tickets_return(struct tickets *tickets, struct ticket *ticket);

/* Ends every operation without success, and logs `cause` first if that will stop a stream. */
void tickets_fail(struct tickets *tickets, const char *cause);

void tickets_destroy(struct tickets *tickets);
