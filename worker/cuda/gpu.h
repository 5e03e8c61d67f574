/* CUDA's errors as ours, and waits that end, for the code inside GPU modules. Any thread may call.
 */
#pragma once

#include <cuda_runtime.h>
#include <pthread.h>
#include <stdbool.h>

#include "common/base/status.h"

/* STATUS_PENDING for cudaErrorNotReady. `call` is the source text of what gave the result. */
enum status gpu_check(cudaError_t result, const char *call, struct error *error);

#define GPU_CHECK(call, error) gpu_check((call), #call, (error))
#define TRY_GPU(call, error) TRY(GPU_CHECK(call, error))

/* At least 1, or an error that says why there is no GPU. */
enum status gpu_count(int *count, struct error *error);

/* A stream whose work goes ahead of the caller's computation, and never waits for it unasked. */
enum status gpu_create_urgent_stream(cudaStream_t *stream, struct error *error);

/* An event for ordering alone. */
enum status gpu_create_event(cudaEvent_t *event, struct error *error);

/* One round of a polling wait that began at `since`: yields at first, and sleeps once it drags. */
void gpu_pause(double since);

/* How long anything may take while a job ends. */
#define GPU_PATIENCE 5.0

/* For calls that can hang once a peer has died. `run` gets a thread of its own, which owns
 * `argument`. */
struct clean_up {
    bool has_started;
    pthread_t thread;
    double deadline;
};

struct clean_up gpu_start_clean_up(void *(*run)(void *), void *argument);

/* False if it never started, or is left behind because it has taken GPU_PATIENCE. */
bool gpu_await_clean_up(struct clean_up clean_up);
