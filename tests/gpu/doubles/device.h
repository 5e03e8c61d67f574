/* The simulated GPUs of one process, on which the doubles of the runtime, cuBLASLt and NCCL stand.
 *
 * One thread does all enqueued work, as late and as far out of order as CUDA's rules allow: work
 * waits until something asks for it, and of the work that may run, the newest goes first. So a
 * missing wait gives wrong data every time. With GPU_DOUBLE_ONE_QUEUE it runs strictly in the order
 * of the calls instead, so work that is enqueued too late never runs. Everything here needs a Call
 * to be alive, or is called from enqueued work. */
#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace doubles
{

/* Ends the process, for mistakes to which the real libraries would answer with undefined results.
 */
[[noreturn]] __attribute__((format(printf, 1, 2))) void misuse(const char *format, ...);

/* The thread lives for good, and takes no signals, as the driver's take none. */
void start_thread(std::function<void()> main);

/* A number from the environment. */
size_t setting(const char *name, size_t fallback);

/* Held by every entry point: takes the one lock, and writes the trace. */
class Call
{
  public:
    explicit Call(size_t bytes = 0, const char *name = __builtin_FUNCTION());
    ~Call();

  private:
    std::unique_lock<std::mutex> lock;
};

/* Returns `error`, and keeps it for cudaGetLastError(). */
cudaError_t fail(cudaError_t error);

int device_count();
int &current_device();

/* 75 for sm_75. */
int architecture();

/* ---- Work ---- */

struct Work {
    std::function<void()> run; /* may be empty */
    bool on_host = false;      /* it runs without the lock, and sees no device memory */

    /* May be empty. Whatever changes their answers is followed by wake_device(). */
    std::function<bool()> possible, wanted_by_peer;
    bool is_polled = false; /* unless this is set */

    std::vector<std::shared_ptr<Work>> after;
    bool wanted = false, done = false;
    bool captured = false; /* it went into a graph, and nothing may wait for it */
    uint64_t number = 0;
    double enqueued_at = 0, done_at = 0;
};
using WorkRef = std::shared_ptr<Work>;

Work simple_work(std::function<void()> run);

cudaStream_t create_stream(bool blocking);
void destroy_stream(cudaStream_t stream);
int stream_device(cudaStream_t stream);

WorkRef enqueue(cudaStream_t stream, Work work);

/* The stream's last unfinished work, or null. */
WorkRef last_work(cudaStream_t stream);

/* Whether `work`, which may be null, is done. Asking makes it run soon. */
bool poll(const WorkRef &work);
void wait(const WorkRef &work);
void wait_for_device();

/* The same with the driver's lock held, so that every call of another thread waits too. */
void wait_for_device_alone();

/* A kernel has faulted, and no more work has any effect. */
void fault();

/* What a call returns that would report such a fault. */
cudaError_t health();

/* This one is called without a Call. */
void wake_device();

/* ---- Graphs ---- */

/* Work in order, with its arguments as they were when it was captured. */
using Captured = std::vector<std::function<void()>>;

/* Between these two, the stream's work is kept and does not run. */
void begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode);
Captured end_capture(cudaStream_t stream);
bool is_capturing(cudaStream_t stream);

/* ---- Memory ---- */

/* Device memory can be touched while work runs, and not after the program's next call. */
void expose_memory(bool exposed);

/* Checks that the current device can reach these bytes, which `what` names. */
void require_reachable(const void *pointer, size_t bytes, const char *what);

} // namespace doubles
