#include "tests/gpu/doubles/device.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <list>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <utility>

struct CUstream_st {
    int device;
    bool legacy;   /* the device's default stream */
    bool blocking; /* takes turns with the default stream */
    bool destroyed;
    std::deque<doubles::WorkRef> queue;
};

namespace doubles
{
namespace
{

/* Work that nobody asks for runs after this many seconds, since a real GPU would get to it. */
constexpr double PATIENCE = 0.25;
constexpr double POLL_PERIOD = 300e-6;

struct Capture {
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    Captured work;
};

struct State {
    std::mutex mutex;
    std::condition_variable_any work_wanted, work_done;
    std::list<CUstream_st> streams;
    std::map<const CUstream_st *, Capture> captures;
    uint64_t enqueued = 0;
    bool started = false, faulted = false;
    bool locked = false;       /* by a call that waits, and lets no other in meanwhile */
    std::deque<WorkRef> queue; /* all streams' work, if they have only one */
};

/* Never destroyed, because the device's thread runs until the process ends. */
State &state()
{
    static auto *state = new State;
    return *state;
}

thread_local bool on_device_thread;

double now()
{
    auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count();
}

int open_trace()
{
    const char *folder = getenv("GPU_DOUBLE_TRACE");
    if (!folder)
        return -1;
    std::string path = std::string(folder) + "/" + std::to_string(getpid()) + ".trace";
    int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (file < 0)
        misuse("cannot write %s", path.c_str());
    return file;
}

CUstream_st &resolve(cudaStream_t handle)
{
    bool legacy = !handle || handle == cudaStreamLegacy;
    for (CUstream_st &stream : state().streams)
        if (legacy ? stream.legacy && stream.device == current_device()
                   : &stream == handle && !stream.destroyed)
            return stream;
    if (!legacy)
        misuse("%p is not a stream, or was destroyed", static_cast<void *>(handle));
    return state().streams.emplace_back(CUstream_st{current_device(), true, true, false, {}});
}

void want(const WorkRef &first)
{
    std::vector<Work *> open{first.get()};
    while (!open.empty()) {
        Work *work = open.back();
        open.pop_back();
        if (work->wanted)
            continue;
        work->wanted = true;
        for (const WorkRef &earlier : work->after)
            open.push_back(earlier.get());
    }
}

/* Returns how long the device may sleep without missing a reason to want more. */
double want_what_is_due()
{
    double sleep = 3600, long_ago = now() - PATIENCE;
    bool overdue = false;
    for (CUstream_st &stream : state().streams) {
        for (const WorkRef &work : stream.queue) {
            if (!work->wanted && work->wanted_by_peer && work->wanted_by_peer())
                want(work);
            overdue |= !work->wanted && work->enqueued_at < long_ago;
            sleep = std::min(sleep, PATIENCE / 4);
        }
        if (!stream.queue.empty() && stream.queue.front()->is_polled)
            sleep = POLL_PERIOD;
    }
    for (CUstream_st &stream : state().streams)
        if (overdue && !stream.queue.empty())
            want(stream.queue.back());
    return sleep;
}

void run(const Work &work)
{
    expose_memory(!work.on_host);
    if (!work.on_host)
        return work.run();
    state().work_done.notify_all();
    state().mutex.unlock();
    work.run();
    state().mutex.lock();
}

bool may_run(const Work &work)
{
    auto done = [](const WorkRef &earlier) { return earlier->done; };
    return work.wanted && std::all_of(work.after.begin(), work.after.end(), done) &&
           (!work.possible || state().faulted || work.possible());
}

bool run_newest()
{
    std::deque<WorkRef> *newest = nullptr;
    for (CUstream_st &stream : state().streams)
        if (!stream.queue.empty() && may_run(*stream.queue.front()) &&
            (!newest || stream.queue.front()->number > newest->front()->number))
            newest = &stream.queue;
    if (!newest)
        return false;
    Work &work = *newest->front();
    if (work.run && !state().faulted)
        run(work);
    work = Work{};
    work.wanted = work.done = true;
    work.done_at = now();
    newest->pop_front();
    return true;
}

void device_main()
{
    on_device_thread = true;
    state().mutex.lock();
    for (;;) {
        double sleep = want_what_is_due();
        bool ran = false;
        while (run_newest())
            ran = true;
        if (ran)
            state().work_done.notify_all();
        else
            state().work_wanted.wait_for(state().mutex, std::chrono::duration<double>(sleep));
    }
}

void wait_alone(const std::function<void()> &wait)
{
    state().locked = true;
    wait();
    state().locked = false;
    state().work_done.notify_all();
}

/* Puts the work behind all other. A call that finds the queue full waits for room. */
void join_the_one_queue(const WorkRef &work)
{
    static const size_t depth = setting("GPU_DOUBLE_ONE_QUEUE", 0);
    std::deque<WorkRef> &queue = state().queue;
    if (depth == 0)
        return;
    if (!queue.empty())
        work->after.push_back(queue.back());
    queue.push_back(work);
    if (queue.size() <= depth)
        return;
    wait_alone([&] { wait(queue.front()); });
    queue.pop_front();
}

/* Calls that a graph could not repeat are forbidden to the threads that the capture's mode names.
 */
void check_against_captures(const std::string &name)
{
    static const auto *unsafe = new std::set<std::string>{
        "cudaMalloc",           "cudaFree",           "cudaHostAlloc",        "cudaFreeHost",
        "cudaHostRegister",     "cudaHostUnregister", "cudaMemcpy",           "cudaEventQuery",
        "cudaEventSynchronize", "cudaStreamQuery",    "cudaStreamSynchronize"};
    for (const auto &[stream, capture] : state().captures) {
        bool is_bound = capture.mode == cudaStreamCaptureModeGlobal ||
                        (capture.mode == cudaStreamCaptureModeThreadLocal &&
                         capture.thread == std::this_thread::get_id());
        if (name == "cudaDeviceSynchronize" || (is_bound && unsafe->count(name)))
            misuse("%s was called while a stream was being captured", name.c_str());
    }
}

WorkRef capture(Capture &into, Work work)
{
    if (work.on_host || work.possible || work.wanted_by_peer || !work.after.empty())
        misuse("only kernels, products, copies and fills can be captured here");
    if (work.run)
        into.work.push_back(std::move(work.run));
    auto stand_in = std::make_shared<Work>();
    stand_in->captured = true;
    return stand_in;
}

void refuse_captured(const WorkRef &work)
{
    if (work && work->captured)
        misuse("something waits for work that was captured into a graph");
}

bool thread_is(const char *expected)
{
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return strcmp(name, expected) == 0;
}

/* A new thread has its parent's name until the parent gives it another. */
bool is_progress_thread()
{
    for (double since = now(); thread_is("gradsum-data"); usleep(1000))
        if (now() > since + 5)
            return true;
    return false;
}

} // namespace

void start_thread(std::function<void()> main)
{
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(std::move(main)).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void misuse(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "GPU double: %s\n", text);
    abort();
}

size_t setting(const char *name, size_t fallback)
{
    const char *text = getenv(name);
    return text ? std::stoull(text) : fallback;
}

Call::Call(size_t bytes, const char *name)
{
    if (on_device_thread)
        misuse("%s was called from a host function", name);
    if (is_progress_thread())
        misuse("%s was called from the progress thread, which must never wait for the driver",
               name);
    lock = std::unique_lock(state().mutex);
    while (state().locked)
        state().work_done.wait(state().mutex);
    if (!state().captures.empty())
        check_against_captures(name);
    static const int trace = open_trace();
    if (trace >= 0)
        dprintf(trace, "%s %zu\n", name, bytes);
}

/* Hiding the memory after every piece of work would take most of a test's time. */
Call::~Call()
{
    if (!thread_is("gradsum-gpu"))
        expose_memory(false);
}

int device_count()
{
    return int(setting("GPU_DOUBLE_DEVICES", 1));
}

int &current_device()
{
    thread_local int device;
    return device;
}

int architecture()
{
    return int(setting("GPU_DOUBLE_ARCHITECTURE", 90));
}

Work simple_work(std::function<void()> run)
{
    Work work;
    work.run = std::move(run);
    return work;
}

cudaStream_t create_stream(bool blocking)
{
    return &state().streams.emplace_back(CUstream_st{current_device(), false, blocking, false, {}});
}

void destroy_stream(cudaStream_t stream)
{
    resolve(stream).destroyed = true;
}

int stream_device(cudaStream_t stream)
{
    return resolve(stream).device;
}

WorkRef enqueue(cudaStream_t handle, Work work)
{
    if (!std::exchange(state().started, true))
        start_thread(device_main);
    CUstream_st &stream = resolve(handle);
    if (is_capturing(handle))
        return capture(state().captures.at(&stream), std::move(work));
    std::for_each(work.after.begin(), work.after.end(), refuse_captured);
    for (const CUstream_st &other : state().streams) {
        bool take_turns = other.device == stream.device && other.blocking && stream.blocking &&
                          (other.legacy || stream.legacy);
        if (take_turns && state().captures.count(&other))
            misuse("the default stream was used while a blocking stream was being captured");
        if ((&other == &stream || take_turns) && !other.queue.empty())
            work.after.push_back(other.queue.back());
    }
    work.number = ++state().enqueued;
    work.enqueued_at = now();
    if (stream.queue.empty() || work.wanted_by_peer)
        state().work_wanted.notify_one();
    WorkRef enqueued = stream.queue.emplace_back(std::make_shared<Work>(std::move(work)));
    join_the_one_queue(enqueued);
    return enqueued;
}

WorkRef last_work(cudaStream_t handle)
{
    if (is_capturing(handle))
        misuse("something waits for a stream that is being captured");
    const CUstream_st &stream = resolve(handle);
    return stream.queue.empty() ? nullptr : stream.queue.back();
}

bool poll(const WorkRef &work)
{
    refuse_captured(work);
    if (work && !work->wanted) {
        want(work);
        state().work_wanted.notify_one();
    }
    return !work || work->done;
}

void wait(const WorkRef &work)
{
    while (!poll(work))
        state().work_done.wait(state().mutex);
}

void wake_device()
{
    std::lock_guard lock(state().mutex);
    state().work_wanted.notify_one();
}

void wait_for_device()
{
    std::vector<WorkRef> last;
    for (const CUstream_st &stream : state().streams)
        if (stream.device == current_device() && !stream.queue.empty())
            last.push_back(stream.queue.back());
    for (const WorkRef &work : last)
        poll(work);
    for (const WorkRef &work : last)
        wait(work);
}

void wait_for_device_alone()
{
    wait_alone(wait_for_device);
}

void begin_capture(cudaStream_t handle, cudaStreamCaptureMode mode)
{
    const CUstream_st &stream = resolve(handle);
    if (stream.legacy || is_capturing(handle))
        misuse("the default stream, or one that is being captured, cannot begin a capture");
    state().captures[&stream] = {mode, std::this_thread::get_id(), {}};
}

Captured end_capture(cudaStream_t handle)
{
    auto entry = state().captures.extract(&resolve(handle));
    if (!entry)
        misuse("a capture was ended that had not begun");
    Capture &ended = entry.mapped();
    if (ended.mode != cudaStreamCaptureModeRelaxed && ended.thread != std::this_thread::get_id())
        misuse("a capture was ended by another thread than began it");
    return std::move(ended.work);
}

bool is_capturing(cudaStream_t handle)
{
    return state().captures.count(&resolve(handle)) > 0;
}

void fault()
{
    state().faulted = true;
}

cudaError_t health()
{
    return state().faulted ? fail(cudaErrorLaunchFailure) : cudaSuccess;
}

} // namespace doubles
