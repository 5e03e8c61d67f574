/* An NCCL communicator that cannot hang its user. No call blocks: after joining, and after each
 * collective, nothing else may be called or put on the stream until communicator_poll() has
 * succeeded. One thread at a time uses it, with the communicator's GPU as its current device.
 *
 * NCCL starts a thread for each call that does not block, so calls should be large. A blocking
 * communicator would save that, but NCCL cannot safely abort one while a call is in progress. */
#pragma once

#include <nccl.h>
#include <stdbool.h>

#include "common/base/status.h"
#include "proto/types.h"
#include "worker/cuda/gpu.h"

/* Starts zeroed. */
struct communicator {
    ncclComm_t nccl;
    int device;
    bool joined;
    ncclResult_t failure; /* the first */
    double failed_at;
    struct clean_up leaving;
};

enum call_kind {
    CALL_ALLREDUCE,
    CALL_REDUCE,
    CALL_REDUCE_SCATTER,
    CALL_BROADCAST,
    CALL_ALLGATHER,
};

struct collective_call {
    enum call_kind kind;
    const void *input;
    void *output;
    uint64_t count; /* of one rank's block, where there are blocks */
    enum dtype dtype;
    enum reduction reduction; /* a sum, product, min or max, with NCCL's own arithmetic */
    int root;
};

enum status communicator_make_id(ncclUniqueId *id, struct error *error);

/* All `size` ranks give the same id. Leave even after a failure. */
enum status communicator_join(struct communicator *communicator, const ncclUniqueId *id, int rank,
                              int size, struct error *error);

/* All ranks make the same calls in the same order. */
void communicator_call(struct communicator *communicator, const struct collective_call *call,
                       cudaStream_t stream);

/* STATUS_PENDING until all ranks have joined, or the latest collective is on its stream. Also for a
 * few seconds after NCCL has lost a peer, so that the job can end first and say which rank it was.
 */
enum status communicator_poll(struct communicator *communicator, struct error *error);

/* As communicator_poll() once NCCL has met an error, and STATUS_OK before. For any time. */
enum status communicator_check(struct communicator *communicator, struct error *error);

/* Unless `idle`, this also ends the collectives that are enqueued. */
void communicator_leave(struct communicator *communicator, bool idle);

/* The same without the wait, which communicator_leave() must then do. */
void communicator_begin_leaving(struct communicator *communicator, bool idle);
